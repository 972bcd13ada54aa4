"""Mistakes that need a long loop, a full counter or a negative step, and slowness that is no mistake."""

import pytest

from kopt_daemon.core.launch import Allocation, Launch, LaunchConfig
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.targets.cuda.cases.sanitized import looping_cases
from kopt_daemon.targets.cuda.runner.messages import Case
from tests.targets.cuda.cases.test_unusual_inputs import each_row
from tests.targets.cuda.test_gate import assert_wrong

on_gpu = pytest.mark.parametrize("executor", [pytest.param("0", marks=pytest.mark.gpu)], indirect=True)
in_module_loop = pytest.mark.asyncio(loop_scope="module")

COPY = """
// kopt: arg x[(n - 1) * abs(incx) + 1]; y[(n - 1) * abs(incy) + 1]
__global__ void copy(const float* x, float* y, int n, int incx, int incy) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    long long from = incx < 0 ? i - (n - 1) : i, to = incy < 0 ? i - (n - 1) : i;
    y[to * incy] = x[from * incx];
}
void launch(const float* x, float* y, int n, int incx, int incy) {
    copy<<<(n + 255) / 256, 256>>>(x, y, n, incx, incy);
}
"""
TALLY = """
__global__ void tally(const int* __restrict__ votes, unsigned* __restrict__ total, int n) {
    unsigned odd = 0;
    for (int i = threadIdx.x; i < n; i += 64) odd += votes[i] & 1;
    atomicAdd(total, odd);
}
void launch(const int* votes, unsigned* total, int n) { tally<<<1, 64>>>(votes, total, n); }
"""
CONTRAST = """
__global__ void contrast(const float* x, float* y, int rows, int cols) {
    const float* row = x + (size_t)blockIdx.x * cols;
    int a = cols / 4, b = cols - a;
    double head = 0, tail = 0;
    for (int c = 0; c < a; ++c) head += row[c];
    for (int c = a; c < cols; ++c) tail += row[c];
    float gap = (a ? head / a : 0) - tail / b;
    y[blockIdx.x] = 1 + gap * gap * ((float)a * b / cols / cols);
}
void launch(const float* x, float* y, int rows, int cols) { contrast<<<rows, 1>>>(x, y, rows, cols); }
"""
SWAP = """
__global__ void swap_pairs(const float* x, float* y, int rows, int cols) {
    __shared__ float tile[512];
    size_t row = (size_t)blockIdx.x * cols;
    for (int start = 0; start < cols; start += 512) {
        for (int k = threadIdx.x; k < 512; k += 32) tile[k] = start + k < cols ? x[row + start + k] : 0.0f;
        __syncthreads();
        for (int k = threadIdx.x; k < 512 && start + k < cols; k += 32) y[row + start + k] = tile[k ^ 1];
        __syncthreads(); // Before the next tile.
    }
}
void launch(const float* x, float* y, int rows, int cols) { swap_pairs<<<rows, 32>>>(x, y, rows, cols); }
"""
INVERT = """
__global__ void invert(const unsigned char* x, unsigned char* y, size_t n) {
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = ~x[i];
}
void launch(const unsigned char* x, unsigned char* y, size_t n) { invert<<<(n + 255) / 256, 256>>>(x, y, n); }
"""


@in_module_loop
@pytest.mark.parametrize(
    ("test", "is_right"),
    [("incx == 1 && incy == 1", True), ("abs(incx) == 1 && abs(incy) == 1", False)],
)
async def test_a_fast_path_meets_negative_strides(compare, test, is_right):
    outcome = await compare(COPY, ("    y[to", f"    if ({test}) from = incx < 0 ? -i : i;\n    y[to"))
    assert (outcome.verdict not in ("wrong", "unverified", "invalid")) == is_right, outcome.reason
    assert is_right or "=-" in outcome.reason


@in_module_loop
async def test_a_counter_is_filled_at_the_largest_shape(compare):
    outcome = await compare(TALLY, ("atomicAdd(total, odd)", "atomicAdd(total, odd & 0xffff)"), shapes="n=4400000")
    assert outcome.verdict == "wrong", outcome
    assert "throughout" in outcome.reason


@in_module_loop
async def test_a_product_of_counts_overflows_in_a_long_row(compare):
    outcome = await compare(CONTRAST, ("(float)a * b", "(float)(a * b)"), shapes="rows=64,cols=64")
    assert outcome.verdict == "wrong", outcome


@on_gpu
@in_module_loop
async def test_a_race_between_two_turns_of_a_loop_is_found(compare):
    """One warp runs in step, so only racecheck sees it."""
    edit = ("__syncthreads(); // Before the next tile.", 'asm volatile("" ::: "memory");')
    outcome = await compare(SWAP, edit, shapes="rows=64,cols=64", sanitizer=True)
    assert outcome.verdict == "wrong", outcome


@on_gpu
@in_module_loop
async def test_slowness_at_a_vast_shape_is_no_verdict(compare):
    """A cast fewer makes kopt run vast shapes, where one block needs far longer than its deadline."""
    loop = "for (auto i = n - n + threadIdx.x; i < n; i += 256)"
    edits = [
        ("size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;\n    if (i < n)", loop),
        ("(n + 255) / 256", "1"),
    ]
    outcome = await compare(INVERT, *edits, shapes="n=65536")
    assert outcome.verdict == "slower", outcome


def test_the_sanitizer_gets_a_long_case_for_each_length_and_a_second_turn_of_a_capped_grid():
    def case(rows, cols):
        geometry = LaunchConfig(grid=(min(rows, 1024), 1, 1), block=(256, 1, 1), shared_bytes=0)
        buffer = Allocation(name="x", element="f32", count=rows * cols, alignment=4)
        launch = Launch(shape={"rows": rows, "cols": cols}, buffers=(buffer,), arguments=(), geometry=geometry)
        return Case(launch=launch, contents=Contents.SIGNED, seed=1)

    passed = [case(*shape) for shape in ((67, 33), (512, 256), (1031, 1), (4100, 4), (4, 4100), (70001, 3), (3, 70001))]
    chosen = looping_cases(passed, ["rows", "cols"], lambda each: each.launch.geometry)
    assert [tuple(each.launch.shape.values()) for each in chosen] == [(67, 33), (4100, 4), (4, 4100)]


@in_module_loop
async def test_last_term_of_a_long_sum(compare):
    body = "float s = 0.0f; for (int c = 0; c < cols; ++c) s += 4.0f + fabsf(row[c]); y[r] = s;"
    original = each_row(body).replace("cols <= 5000", "cols <= 100000")
    assert_wrong(await compare(original, ("c < cols", "c < cols - (cols > 20000)")), "ends of its rows")
