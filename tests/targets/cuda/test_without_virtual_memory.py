"""Where no page can be left unmapped, memcheck finds the stray reads. The CPU device stands in for such a card."""

from types import SimpleNamespace

import pytest

from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.outcome import Check
from kopt_daemon.targets.cuda import trial as gate
from tests.targets.cuda.test_gate import elementwise

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.parametrize("executor", ["cpu"], indirect=True)]
KERNEL, EDIT = elementwise("y[i] = x[i] * 2.0f;"), ("x[i] * 2.0f", "x[i] + x[i]")


@pytest.fixture
def card(monkeypatch):
    state = SimpleNamespace(virtual_memory=False, memcheck="passed", checked=[], small=[])

    async def finish(trial):
        await trial._measure_coverage()
        trial._facts = DeviceFacts(id="0", name="vGPU", virtual_memory=state.virtual_memory)
        state.small = [case for case in trial._verifiers[0].passed if case.launch.size <= gate.SMALL_BYTES]
        await trial._sanitize()

    async def run_sanitizers(_facts, candidate, *_original):
        state.checked = candidate[0][1]
        return [Check(name="memcheck", status=state.memcheck, detail="the cause")]

    monkeypatch.setattr(gate.CudaTrial, "check_further", finish)
    monkeypatch.setattr(gate, "run_sanitizers", run_sanitizers)
    return state


@pytest.mark.parametrize("virtual_memory", [True, False])
async def test_memcheck_gets_every_small_case(compare, card, virtual_memory):
    card.virtual_memory = virtual_memory
    assert (await compare(KERNEL, EDIT, sanitizer=True)).verdict == "correct"
    assert (len(card.checked) >= len(card.small)) != virtual_memory


@pytest.mark.parametrize(("sanitizer", "cause"), [(True, "the cause"), (False, "--no-sanitizer")])
async def test_there_is_no_verdict_without_memcheck(compare, card, sanitizer, cause):
    card.memcheck = "not run"
    with pytest.raises(UnavailableError, match=f"no virtual memory management.*{cause}"):
        await compare(KERNEL, EDIT, sanitizer=sanitizer)
