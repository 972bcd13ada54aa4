"""racecheck's reports on kernels with named barriers."""

import re
from pathlib import Path

import pytest

from benchmarks.harness import CANDIDATES, EXAMPLES, judge, open_device, prepare, shapes_of
from kopt_daemon.core.build import Program
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.core.outcome import GateOptions
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.sanitizing import run_sanitizers
from kopt_daemon.toolchain import sanitizer
from kopt_daemon.toolchain.nvrtc import compile_program
from kopt_daemon.toolchain.process import ProcessResult
from kopt_daemon.toolchain.sass import BarrierIntervals, disassemble
from kopt_daemon.workload.binding import bind

RECORDINGS = Path(__file__).parents[3] / "recordings"
NAMED = 'asm volatile("bar.sync %0, 64;" ::"r"(group + 1) : "memory");'
GROUPS = f"""
__global__ void groups(const float* x, float* y, int n) {{
    __shared__ float tile[128], sums[128];
    int t = threadIdx.x, group = t / 64, i = blockIdx.x * 128 + t;
    float value = i < n ? x[i] : 0.f, sum = 0.f;
#pragma unroll 1
    for (int turn = 0; turn < 1 + 2 * group; ++turn) {{
        tile[t] = value;
        {NAMED}
        sum += tile[t ^ 32];
        {NAMED} // frees the tile
    }}
    __syncthreads();
    sums[t] = sum;
    __syncthreads();
    if (i < n) y[i] = sums[t ^ 64];
}}
void launch(const float* x, float* y, int n) {{ groups<<<(n + 127) / 128, 128>>>(x, y, n); }}
"""
BY_BLOCK = """tile[t] = value;
    __syncthreads();
    for (int turn = 0; turn < 1 + 2 * group; ++turn) sum += tile[t ^ 32];
"""


def compiled(text, name):
    return compile_program(Program(text=text.partition("void launch")[0], names=(name,)), "sm_90")


async def accesses(binary):
    """The offsets of the shared stores and loads, in order."""
    return [int(at, 16) for at in re.findall(r"/\*(\w+)\*/ +(?:@\S+ +)?(?:STS|LDS)", await disassemble(binary))]


def race(write, *reads):
    lines = [f"Error: Race reported between Write access at groups(float *)+{write:#x} in k.cu:{write}"]
    lines += [f"    and Read access at groups(float *)+{read:#x} in k.cu:{read} [64 hazards]" for read in reads]
    return "".join(f"========= {line}\n" for line in lines)


@pytest.mark.parametrize("has_real_race", [False, True])
async def test_only_races_that_no_block_barrier_rules_out_count(monkeypatch, has_real_race):
    binary = compiled(GROUPS, "groups")
    store, load, last_store, last_load = await accesses(binary)
    report = race(last_store, last_load) + race(store, last_load, *[load] * has_real_race)
    reports = iter([report + "========= RACECHECK SUMMARY: 2 hazards displayed (2 errors, 0 warnings)\n"])

    async def run_tool(command, _seconds):
        found = next(reports, None) if "racecheck" in command else None
        return ProcessResult(9, found) if found else ProcessResult(0, "========= ERROR SUMMARY: 0 errors\n")

    monkeypatch.setattr(sanitizer, "find_tool", str)
    monkeypatch.setattr(sanitizer, "run_tool", run_tool)
    _, check, _ = await run_sanitizers(DeviceFacts(id="0", name="GPU"), [(binary, [])], [(binary, [])])
    assert check.status == ("failed" if has_real_race else "passed")
    assert (f"Write access at k.cu:{store} and Read access at k.cu:{load}" in check.detail) == has_real_race


@pytest.mark.parametrize(
    ("body", "is_separated"),
    [
        ("s[t] = 1; __syncthreads(); y[t] = s[n];", True),
        ("s[t] = 1; wait(); y[t] = s[n];", True),
        ("s[t] = 1; if (n > 3) __syncthreads(); y[t] = s[n];", False),
        ('s[t] = 1; asm volatile("bar.sync 1, 64;" ::: "memory"); y[t] = s[n];', False),
        ('_Pragma("unroll 1") for (int i = 0; i < n; ++i) { s[t] = i; __syncthreads(); y[i] = s[n]; }', False),
    ],
    ids=["barrier", "in a function", "sometimes", "named", "next turn"],
)
async def test_a_barrier_must_lie_on_every_path(body, is_separated):
    binary = compiled(
        "__device__ __noinline__ void wait() { __syncthreads(); }\n"
        f"__global__ void k(float* y, int n) {{ __shared__ float s[128]; int t = threadIdx.x; {body} }}",
        "k",
    )
    store, load = await accesses(binary)
    assert BarrierIntervals(await disassemble(binary), binary.entry).separates(store, load) == is_separated


async def test_a_recorded_race_stands():
    binary = compiled((CANDIDATES / "sgemm.missing_barrier.cu").read_text(), "sgemm")
    intervals = BarrierIntervals(await disassemble(binary), binary.entry)
    result = ProcessResult(9, (RECORDINGS / "racecheck.txt").read_text())
    assert sanitizer.read_report("racecheck", result, intervals.separates).status == "failed"


@pytest.mark.gpu
async def test_uneven_named_barriers_pass_and_a_missing_one_does_not(tmp_path):
    (path := tmp_path / "groups.cu").write_text(re.sub(r"(?s)#pragma.*tile\n    }\n", BY_BLOCK, GROUPS))
    async with open_device("0") as executor:
        original = await prepare(executor, path)
        options = GateOptions(shapes=shapes_of(original, "n=65536"))
        right = await judge(executor, original, GROUPS, options)
        # Each turn stores the same value, so only racecheck can see this one.
        racing = await judge(executor, original, GROUPS.replace(NAMED + " // frees the tile", ""), options)
    assert not right.rejected, right.reason
    assert {check.name: check.status for check in right.checks}["racecheck"] == "passed"
    assert racing.verdict == "wrong"


async def attention_runs(executor):
    """A model's reply at which racecheck raised its false alarm, at lengths that its warp groups share unequally."""
    reply = (RECORDINGS / "replies" / "examples" / "attention.r1.p1.reply.md").read_text()
    original = await prepare(executor, EXAMPLES / "attention.cu")
    text = re.search(r"(?s)```cuda\n(.*?)```", reply)[1]
    candidate = compile_program(Program(text=text, names=("attention",)), original.builds[0].binary.arch)
    launches = [bind(original.builds[0], {"heads": 2, "seq": seq}) for seq in (37, 131, 192)]
    geometries = [LaunchConfig(grid=(blocks, 2, 1), block=(256, 1, 1), shared_bytes=160 << 10) for blocks in (1, 2, 2)]
    edited = [each.model_copy(update={"geometry": new}) for each, new in zip(launches, geometries, strict=True)]
    return [
        [(binary, [Case(launch=each, contents=Contents.SIGNED, seed=1) for each in listed])]
        for binary, listed in ((candidate, edited), (original.builds[0].binary, launches))
    ]


@pytest.mark.gpu
async def test_attention_with_a_barrier_for_each_warp_group_passes_racecheck():
    async with open_device("0") as executor:
        runs = await attention_runs(executor)
    checks = await run_sanitizers(DeviceFacts(id="0", name="GPU"), *runs)
    assert [check.status for check in checks] == ["passed"] * 3, checks
