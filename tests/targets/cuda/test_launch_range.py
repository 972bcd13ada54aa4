"""A candidate must launch wherever the original does, also at sizes that never run."""

import pytest

from kopt_daemon.core.device import CPU
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.targets.cuda.candidate import prepare_candidate
from kopt_daemon.workload.launch_range import LaunchRange
from kopt_daemon.workload.refusals import Limit
from kopt_daemon.workload.shapes import ShapeSpace
from tests.targets.cuda.test_shapes import PEAKS, gate
from tests.workload.planned import prepared

ROWS = """
template <int V> __global__ void op(const float* x, float* y, int rows, int n) {
    for (int r = blockIdx.x; r < rows; r += gridDim.x)
        for (int i = threadIdx.x; i < n; i += blockDim.x) y[(size_t)r * n + i] = x[(size_t)r * n + i];
}
void run(const float* x, float* y, int rows, int n) { op<1><<<rows, 128>>>(x, y, rows, n); }
"""
LAUNCH = "op<1><<<rows, 128>>>"
TILES = ROWS.replace("<<<rows, 128", "<<<dim3(rows, (n + 15) / 16), 128")
CACHED = "op<1><<<rows, 128, n <= 14000 ? 4 * n : 0>>>"
CARVED = """
__global__ void op(const float* x, float* y, int n) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = x[i];
}
void run(const float* x, float* y, int n) { op<<<1, 128>>>(x, y, n); }
"""


def opt_in(size, instance="op<1>"):
    return f"cudaFuncSetAttribute({instance}, cudaFuncAttributeMaxDynamicSharedMemorySize, {size});"


def limits(text, *edits):
    original = prepared(text)
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    build, candidate = original.builds[0], prepare_candidate(original, text)
    assert candidate.reason is None, candidate.reason
    shapes = LaunchRange(build, ShapeSpace(build, CPU), CPU).refused_shapes(candidate.builds[0])
    return {each.refusal.limit for each in shapes if not each.is_comparable}


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ("op<1><<<(rows + 3) / 4, min((n + 31) / 32 * 32, 1024)>>>", None),
        ("op<1><<<dim3(1, (rows + 63) / 64), 128>>>", Limit.GRID_ROWS),
        ("op<1><<<rows, n < 1100 ? n : 256>>>", Limit.OTHER),
        ("op<1><<<rows, n > 5000 && n < 5100 ? 2048 : 256>>>", Limit.OTHER),
        (CACHED, Limit.OPT_IN),
        (CACHED.replace("14000", "12288"), None),
        (opt_in("4 * 14000") + CACHED, None),
        (opt_in("n <= 14000 ? 4 * n : 0") + CACHED, None),
        (opt_in("4 * 13999") + CACHED, Limit.OPT_IN),
        (opt_in("300 * 1024") + CACHED, Limit.OPT_IN),
        (opt_in("65536", "op<2>") + CACHED, Limit.OPT_IN),
        (opt_in("4 * n") + "op<1><<<rows, 128, 4 * n>>>", Limit.OPT_IN),
    ],
)
def test_limits_are_checked_over_the_whole_range(launch, expected):
    found = limits(ROWS, (LAUNCH, launch))
    assert bool(found) == bool(expected)
    assert found <= {expected, Limit.OTHER}


@pytest.mark.parametrize(
    ("top", "before", "expected"),
    [
        (f"void init() {{ {opt_in(56000)} }}", "", set()),
        (f"void init() {{ {opt_in(50000)} }}", "", {Limit.OPT_IN}),
        ("", f"if (n > 12288) {opt_in(56000)}", set()),
        ("", f"if (n > 13000) {opt_in(56000)}", {Limit.OPT_IN}),
    ],
)
def test_the_programs_own_opt_in_counts_as_far_as_it_goes(top, before, expected):
    text = ROWS.replace("void run", f"{top}\nvoid run").replace(LAUNCH, f"{before} {LAUNCH}")
    assert limits(text, (LAUNCH, CACHED)) == expected


def test_an_opt_in_after_the_launch_does_not_count():
    assert limits(ROWS, (f"{LAUNCH}(x, y, rows, n);", f"{CACHED}(x, y, rows, n); {opt_in(65536)}")) == {Limit.OPT_IN}


@pytest.mark.parametrize(
    ("attribute", "launch"),
    [("__launch_bounds__(256)", "<<<rows, n > 99999 ? 512 : 256"), ("__cluster_dims__(2, 1, 1)", "<<<rows, 128")],
)
def test_the_kernels_own_limits_count(attribute, launch):
    assert limits(ROWS, ("void op", f"void {attribute} op"), ("<<<rows, 128", launch)) == {Limit.OTHER}


def test_tiles_may_run_out_of_rows_where_the_originals_do():
    assert not limits(TILES, ("dim3(rows, (n + 15) / 16)", "dim3(n, (rows + 63) / 64)"))
    assert limits(TILES, ("dim3(rows, (n + 15) / 16)", "dim3(n, (rows + 15) / 16)")) == {Limit.GRID_ROWS}
    assert limits(TILES, ("(n + 15) / 16", "(n + 3) / 4")) == {Limit.GRID_ROWS}


@gate
async def test_the_gate_evaluates_the_launch(compare):
    outcome = await compare(ROWS, (LAUNCH, CACHED))
    assert outcome.verdict == "wrong"
    assert "n=12289 (evaluated, not run)" in outcome.reason


@gate
async def test_carved_shared_memory_is_tried_at_odd_warp_counts(compare):
    body = """extern __shared__ float parts[]; int warps = blockDim.x / 32;
    if (n % 32 == 0 && warps > 1 && threadIdx.x == 0) *(double*)(parts + warps) = 0; for ("""
    outcome = await compare(CARVED, ("for (", body), ("1, 128", "1, max(32, min((n + 31) / 32 * 32, 1024)), 256"))
    assert outcome.verdict == "wrong"
    assert "misaligned" in outcome.reason


@gate
async def test_a_shape_that_the_user_gave_is_verified_as_given(compare, executor):
    edit = ("y[i] = m;", "y[i] = m + (rows - n == 777 && n > 1500);")
    assert (await compare(PEAKS, edit, shapes="rows=2377,n=1600")).verdict == "wrong"
    if not executor.facts.is_gpu:
        with pytest.raises(UnavailableError, match="cannot be verified at rows=30000,n=30000"):
            await compare(PEAKS, ("y[i] = m;", "y[i] = 1 * m;"), shapes="30000^2")


def test_a_size_that_counts_a_host_loop_is_swept_only_as_far_as_the_loop_is_evaluated():
    looped = "int threads = 1; for (int k = 0; k < n; ++k) threads = threads * 5 % 127 + 1; op<<<1, threads>>>"
    build = prepared(CARVED.replace("op<<<1, 128>>>", looped)).builds[0]
    tops = {sweep.top for sweep in LaunchRange(build, ShapeSpace(build, CPU), CPU)._sweeps}
    assert tops
    assert all(1024 <= top <= 2**18 for top in tops)
