"""A candidate's shared memory is checked for new races also where racecheck cannot run, or fails the original."""

import pickle
from pathlib import Path

import pytest

from kopt_daemon.core.build import Binary, Program
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.launch import Launch, LaunchConfig
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.targets.cuda import trial as gate
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.sanitizing import run_sanitizers
from kopt_daemon.toolchain import sanitizer
from kopt_daemon.toolchain.process import ProcessResult
from tests.targets.cuda.test_gate import elementwise
from tests.targets.cuda.test_sanitized_kernels import named

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]
on_cpu = pytest.mark.parametrize("executor", ["cpu"], indirect=True)
SWAP = named("", "swap")
RIGHT = ("threadIdx.x ^ 1", "1 ^ threadIdx.x")
# One warp runs in step on a GPU, and this keeps the store before the load there, so the results stay right.
NO_BARRIER = ("__syncthreads();", "__threadfence_block();")


@pytest.fixture
def no_sanitizer(monkeypatch):
    """The tool is also looked for outside PATH, so the search itself is replaced."""
    monkeypatch.setattr(sanitizer, "find_tool", lambda _name: None)


@pytest.fixture
def blind_card(monkeypatch, no_sanitizer):
    """The CPU device stands in for a GPU on which every case has passed."""

    async def verify(trial):
        trial._first.passed = list(trial._first.baseline.cases)

    async def finish(trial):
        trial._witnesses[trial._first] = []
        trial._facts = DeviceFacts(id="0", name="GPU", virtual_memory=True)
        await trial._sanitize()

    monkeypatch.setattr(gate.CudaTrial, "verify", verify)
    monkeypatch.setattr(gate.CudaTrial, "check_further", finish)


def statuses(outcome):
    return {check.name: check.status for check in outcome.checks}


async def check_with_no_racecheck(compare):
    right = await compare(SWAP, RIGHT, shapes="n=4096", sanitizer=True)
    assert not right.rejected, right.reason
    assert (statuses(right)["racecheck"], statuses(right)["races on the CPU device"]) == ("not run", "passed")
    racing = await compare(SWAP, NO_BARRIER, shapes="n=4096", sanitizer=True)
    assert (racing.verdict, statuses(racing).get("races on the CPU device")) == ("wrong", "failed"), racing.reason


@on_cpu
async def test_the_cpu_device_stands_in(compare, blind_card):
    await check_with_no_racecheck(compare)


@pytest.mark.parametrize("executor", [pytest.param("0", marks=pytest.mark.gpu)], indirect=True)
async def test_a_gpu_with_no_sanitizer(compare, no_sanitizer):
    await check_with_no_racecheck(compare)
    inline_ptx = ("__syncthreads();", 'asm volatile("bar.sync 0;" ::: "memory");')
    outcome = await compare(SWAP, inline_ptx, shapes="n=4096", sanitizer=True)
    assert (outcome.verdict, "inline PTX" in outcome.reason) == ("unverified", True), outcome.reason


@on_cpu
@pytest.mark.parametrize("has_shared", [True, False])
async def test_shared_memory_that_nothing_checks_is_unverified(compare, executor, blind_card, monkeypatch, has_shared):
    async def with_inline_ptx(self, original, build, case, seconds):
        await self._compiler(Program(text='__global__ void k() { asm("bar.sync 0;"); }', names=("k",)), "cpu")

    monkeypatch.setattr(gate.RaceEmulator, "_fault", with_inline_ptx)
    pair = (SWAP, RIGHT) if has_shared else (elementwise("y[i] = x[i] * 2;"), ("* 2", "+ x[i]"))
    outcome = await compare(*pair, sanitizer=True)
    assert outcome.verdict == ("unverified" if has_shared else "correct")
    assert all(each in outcome.reason for each in ("was not found", "inline PTX", "--no-sanitizer")) == has_shared
    assert (await compare(*pair, sanitizer=False)).verdict == "correct"


LINES = ["s[t] = 1;", "y[t] = s[t ^ 1];", "y[t] += s[t ^ 32];", "y[t] = s[t ^ 1];"]


def report(severity, write, *reads):
    lines = [f"{severity}: Race reported between Write access at k(float *)+0x10 in /a/k.cu:{write}"]
    lines += [f"    and Read access at k(float *)+0x20 in /a/k.cu:{read} [64 hazards]" for read in reads]
    lines.append("RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)")
    return ProcessResult(9, "".join(f"========= {line}\n" for line in lines))


@pytest.mark.parametrize(
    ("found", "status"),
    [
        (("Warning", 11, 12), "passed"),
        (("Warning", 11, 12, 13), "failed"),
        (("Warning", 11, 12, 14), "failed"),
        (("Error", 11, 12), "failed"),
    ],
    ids=["moved", "another line", "a second copy", "across warps"],
)
async def test_only_the_originals_own_races_are_excused(monkeypatch, found, status):
    reports = iter([report(*found), report("Warning", 1, 2)])

    async def run_tool(command, _seconds):
        return next(reports) if "racecheck" in command else ProcessResult(0, "========= ERROR SUMMARY: 0 errors\n")

    monkeypatch.setattr(sanitizer, "find_tool", str)
    monkeypatch.setattr(sanitizer, "run_tool", run_tool)
    programs = [Program(text="\n".join([f'#line {first} "/a/k.cu"', *LINES, ""]), names=("k",)) for first in (11, 1)]
    runs = [(Binary(arch="sm_90", image=b"", symbols={"k": "k"}), [])]
    _, check, _ = await run_sanitizers(DeviceFacts(id="0", name="GPU"), runs, runs, programs)
    assert check.status == status, check.detail


@pytest.mark.parametrize(("access", "status"), [("read of size 12", "passed"), ("read of size 4", "failed")])
async def test_only_a_wide_read_may_end_in_the_last_vector_of_shared_memory(monkeypatch, access, status):
    async def run_tool(command, _timeout):
        [(_, [case])] = pickle.loads(Path(command[-1]).read_bytes())[1]
        lines = [f"Invalid __shared__ {access} bytes", "    at k(float *)+0x10 in /a/k.cu:3"]
        lines = lines if "memcheck" in command and case.launch.geometry.shared_bytes == shared else []
        lines.append(f"ERROR SUMMARY: {len(lines) // 2} errors")
        return ProcessResult(9 * (len(lines) > 1), "".join(f"========= {line}\n" for line in lines))

    def runs(size):
        geometry = LaunchConfig(grid=(1, 1, 1), block=(32, 1, 1), shared_bytes=size)
        case = Case(
            launch=Launch(shape={}, buffers=(), arguments=(), geometry=geometry), contents=Contents.SIGNED, seed=1
        )
        return [(Binary(arch="sm_90", image=b"", symbols={"k": "k"}), [case])]

    shared = 8
    monkeypatch.setattr(sanitizer, "find_tool", lambda name: name)
    monkeypatch.setattr(sanitizer, "run_tool", run_tool)
    checks = await run_sanitizers(DeviceFacts(id="0", name="GPU"), runs(shared), runs(0))
    assert {check.name: check.status for check in checks}["memcheck"] == status
