"""What drafting does on systems and with replies that the command's tests cannot arrange."""

import sys

import pytest

from kopt_daemon.drafting.builtin import built_in_operators
from kopt_daemon.drafting.first_draft import first_draft
from kopt_daemon.executors.local import LocalExecutors
from kopt_daemon.llm.base import Reply
from kopt_daemon.model.element import Element
from kopt_daemon.model.errors import UnavailableError
from kopt_daemon.model.outcome import Check, Outcome
from kopt_daemon.model.settings import Settings
from kopt_daemon.model.task import Task

SOFTMAX = built_in_operators()["softmax"].kernel({"x": Element.F16, "y": Element.F16})
REFERENCE = "```python\ndef reference(x):\n    return x.softmax(-1)\n```"


class Model:
    def __init__(self, *replies):
        self.replies, self.prompts = list(replies), []

    async def complete(self, question):
        self.prompts.append(question.prompt)
        return Reply(text=self.replies.pop(0), output_tokens=10) if self.replies else None


class Unconfined:
    """Builds for real, and answers as the gate does on a system with no Landlock."""

    def __init__(self, executor):
        self.prepare, self.references = executor.prepare, []

    async def judge(self, original, _candidate, _options):
        self.references.append(original.builds[0].plan.reference)
        gap = Check(name="isolation", status="not run", detail="your files stay readable")
        return Outcome(verdict="correct", reason="It matches.", checks=(gap,))


@pytest.fixture
async def device():
    executors = LocalExecutors()
    yield Unconfined(await executors.get("cpu"))
    await executors.close()


@pytest.fixture
def draft(device, tmp_path):
    async def devices(_settings):
        return device

    async def run(operator, model, **fields):
        task = Task(operator=operator, path=str(tmp_path / f"{operator}.cu"), **fields)
        return await first_draft(task, Settings(), devices, model, lambda _: None)

    return run


async def test_without_torch_only_kopts_own_kernels_start_and_say_so(draft, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    model = Model()
    written = await draft("softmax", model)
    assert (written.author, written.reference, "kopt: reference" in written.text) == ("kopt", None, False)
    assert "not checked against a reference" in written.notes[-1]
    with pytest.raises(UnavailableError, match="needs PyTorch"):
        await draft("rows", model, description="softmax")
    assert model.prompts == []


async def test_an_unconfined_system_waits_for_the_user_and_pays_for_no_reply_twice(draft, device):
    pytest.importorskip("torch")
    model = Model(REFERENCE, f"```cuda\n{SOFTMAX.replace('softmax', 'rows')}```")
    with pytest.raises(UnavailableError, match=r"(?s)--trust-reference.*x\.softmax"):
        await draft("rows", model, description="softmax")
    assert device.references == [None]
    written = await draft("rows", model, description="softmax", trust_reference=True)
    assert device.references[-1].endswith(":reference")
    assert (len(model.prompts), [each.usage.output_tokens for each in written.exchanges]) == (2, [10, 10])


async def test_a_launch_cannot_narrow_a_built_in_operators_shapes(draft):
    pytest.importorskip("torch")
    narrowed = SOFTMAX.replace("    const int threads", "    if (N % 8 != 0) return;\n    const int threads")
    model = Model(f"```cuda\n{narrowed}```", f"```cuda\n{SOFTMAX}```")
    assert (await draft("softmax", model)).author == "model"
    assert "It must run at every shape" in model.prompts[1]
