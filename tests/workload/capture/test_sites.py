"""Which launch in the source a capture is matched to, and that a rewrite of that launch is then verified."""

from unittest.mock import Mock

import numpy as np
import pytest

from kopt_daemon.core.source import Project
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.text.files import read_source
from kopt_daemon.targets.cuda.candidate import prepare_candidate
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.capture import sites
from kopt_daemon.workload.prepare import prepare as prepare_here
from tests.workload.capture.made import capture, compare, prepare

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]

STEP = """
template <int V> __global__ void step(float* x, int n) {
    int i = (blockIdx.x * blockDim.x + threadIdx.x) * V;
    for (int k = i; k < i + V && k < n; ++k) x[k] += 1;
}
template <int V> void run(float* x, int n) { step<V><<<(n + 64 * V - 1) / (64 * V), 64>>>(x, n); }
"""
PAIRS = """
__global__ void pairs(float* x, int half) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, at = i / half * 2 * half + i % half;
    x[at] += x[at + half];
}
void run(float* x, int bits) {
    int n = 1 << bits, blocks = n / 64;
    for (int left = bits; left > 0; --left, n >>= 1) pairs<<<blocks, 32>>>(x, n / 2);
}
"""
EDGE = """
__global__ void edge(float* x, int rows, int columns, bool down) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < (down ? rows : columns)) x[down ? i * columns : i] += 1;
}
void run(float* x, int rows, int columns, bool down) {
    int count = down ? rows : columns;
    edge<<<(count + 31) / 32, 32>>>(x, rows, columns, down);
}
"""
VIEW = """
template <class T> struct View {
    View(int count, long* steps, T* start);
    T* data;
    long steps[3];
    long rank;
};
__global__ void bump(View<float> view, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) view.data[i * view.steps[view.rank - 1]] += 1;
}
void run(float* x, int n) {
    long steps[] = {1};
    View<float> view(1, steps, x);
    bump<<<(n + 63) / 64, 64>>>(view, n);
}
"""


async def followed(executor, path):
    prepared = await prepare(executor, path)
    assert prepared.builds, prepared.reason
    assert (prepared.builds[0].plan.origin, prepared.builds[0].plan.fixed_geometry) == ("capture", None)
    return prepared


async def test_the_instance_is_found_among_many_that_only_the_compiler_tells_apart(executor, write, tmp_path):
    calls = "".join(f"run<sizeof(long long) - {less}>(x, n);" for less in range(7, 1, -1))
    path = write(STEP + f"void all(float* x, int n) {{ {calls} }}")
    capture(tmp_path, "_Z4stepILi6EEvPfi", 3, 64, [np.ones(1000, "f4"), 1000])
    build = (await followed(executor, path)).builds[0]
    assert bind(build, {"n": 3840}).geometry.grid[0] == 10


async def test_a_template_argument_may_come_through_a_macro(executor, write, tmp_path):
    macros = "#define RUN(v) run<v>(x, n)\n#define BOTH(v) RUN(v); RUN(2 * v)\n"
    path = write(STEP + macros + "void all(float* x, int n) { BOTH(2); }")
    capture(tmp_path, "_Z4stepILi4EEvPfi", 4, 64, [np.ones(1000, "f4"), 1000])
    prepared = await followed(executor, path)
    assert [each.instance for each in prepared.builds] == ["step<4>", "step<2>"]
    edited = prepare_candidate(prepared, prepared.source.text.replace(", 64>>>", ", 32 * V>>>"))
    assert [bind(each, {"n": 1000}).geometry.block[0] for each in edited.builds] == [128, 64]


async def test_a_name_that_the_macro_declares_is_not_taken_for_the_callers(executor, write):
    macro = "#define RUN(v) { constexpr int W = v; run<W>(x, n); }\n"
    prepared = await prepare(executor, write(STEP + macro + "constexpr int W = 8;\nvoid f(float* x, int n) { RUN(2) }"))
    assert "step<8>" not in [each.instance for each in prepared.builds]


@pytest.mark.parametrize("turn", [1, 4])
async def test_a_launch_may_come_from_any_turn_of_a_loop(executor, write, tmp_path, turn):
    path = write(PAIRS)
    capture(tmp_path, "_Z5pairsPfi", 1 << 12, 32, [np.ones(1 << 18, "f4"), 1 << (17 - turn)])
    prepared = await followed(executor, path)
    plan = prepared.builds[0].plan
    assert (plan.turn, plan.shapes[0].shape) == (turn, {"bits": 18})
    assert not plan.is_optional
    assert (0, "inferred") in [(each.plan.turn, each.plan.origin) for each in prepared.builds]
    edited = prepared.source.text.replace("<<<blocks, 32>>>", "<<<blocks, left == 18 - TURN ? 16 : 32>>>")
    build = prepare_candidate(prepared, edited.replace("TURN", str(turn))).builds[0]
    assert bind(build, {"bits": 18}).geometry.block[0] == 16


async def test_the_host_has_the_flag_that_the_kernel_got_and_the_other_value_is_verified(executor, write, tmp_path):
    path = write(EDGE)
    capture(tmp_path, "_Z4edgePfiib", 2, 32, [np.ones(2500, "f4"), 50, 50, False])
    prepared = await followed(executor, path)
    assert bind(prepared.builds[0], {"rows": 7, "columns": 96}).geometry.grid[0] == 3
    for count in ("rows", "columns"):
        assert (await compare(executor, prepared, ("count = down ? rows : columns", f"count = {count}"))).rejected


async def test_what_a_constructor_sets_keeps_its_captured_value_while_the_size_varies(executor, write, tmp_path):
    path = write(VIEW)
    capture(tmp_path, "_Z4bump4ViewIfEi", 16, 64, [[np.ones(1000, "f4"), *np.int64([1, 77, -5, 1])], 1000])
    prepared = await followed(executor, path)
    assert prepared.builds[0].plan.dimensions == ("n",)
    assert (await compare(executor, prepared, ("i * view.steps[view.rank - 1]", "i"))).rejected
    assert not (await compare(executor, prepared, ("(n + 63) / 64, 64", "(n + 127) / 128, 128"))).rejected
    assert (await compare(executor, prepared, ("(n + 63) / 64", "16"))).verdict == "wrong"


async def test_a_captured_instance_reads_no_other_instances_launch(write, tmp_path, monkeypatch):
    calls = "".join(f"run<{count}>(x, n);" for count in range(1, 5))
    source = read_source(write(STEP + f"void all(float* x, int n) {{ {calls} }}"))
    capture(tmp_path, "_Z4stepILi4EEvPfi", 3, 64, [np.ones(768, "f4"), 768])
    planner = Mock(wraps=sites.Planner)
    monkeypatch.setattr(sites, "Planner", planner)
    plan = prepare_here(source, find_kernels(source)[0], Project(), "sm_90").builds[0].plan
    assert (plan.origin, plan.fixed_geometry, planner.call_count) == ("capture", None, 1)
