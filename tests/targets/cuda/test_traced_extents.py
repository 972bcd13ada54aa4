"""Where no formula gives a buffer's extent, a trace at each shape does, and no relation between sizes is assumed."""

from fractions import Fraction

import pytest

from kopt_daemon.core.device import CPU
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.dimensions import Array, StridedAxis
from kopt_daemon.workload.shapes import ShapeSpace
from tests.targets.cuda.test_shapes import gate, kernel
from tests.workload.planned import built

GATHER = kernel(
    "const char* x, float* y, int n, int width, int row_bytes",
    "if (i < n) y[i] = 2 * *(const float*)(x + i / width * (size_t)row_bytes + i % width * 4);",
    "(n + 63) / 64",
)


def sizes(build, **shape):
    return [each.count for each in bind(build, shape).buffers]


def test_each_shape_gets_what_the_kernel_touches_there():
    build = built(GATHER)
    assert build.plan.is_traced and not build.plan.assumptions
    assert sizes(build, n=25, width=10, row_bytes=48) == [2 * 12 + 5, 25]
    assert sizes(build, n=1_000_003, width=1000, row_bytes=4000) == [1_000_003, 1_000_003]


def test_it_is_timed_contiguous_at_a_size_that_fills_a_card():
    shape = ShapeSpace(built(GATHER), CPU).full(2**36)
    assert shape["row_bytes"] == 4 * shape["width"] and shape["n"] >= 2**25


def test_a_grid_stride_loop_is_traced_to_its_last_turn():
    body = "for (; i < n; i += gridDim.x * 64) y[i] = x[i / width * pitch + i % width];"
    build = built(kernel("const float* x, float* y, int n, int width, int pitch", body, "4096"))
    n = 4096 * 64 * 2 + 100_001
    assert build.plan.is_traced and sizes(build, n=n, width=7, pitch=7) == [n, n]


def test_a_buffer_whose_end_is_reached_from_within_the_grid_is_large_enough():
    body = "if (i < n) y[i] = i / width < rows ? x[i / width * pitch + i % width] : 0;"
    build = built(kernel("const float* x, float* y, int n, int width, int rows, int pitch", body, "(n + 63) / 64"))
    assert build.plan.is_traced
    for rows in (3, 50, 700, 9000):
        assert rows * 100 <= sizes(build, n=1_000_000, width=100, rows=rows, pitch=100)[0] <= rows * 200


@gate
@pytest.mark.parametrize(
    ("new", "is_right"), [("(size_t)row_bytes * (i / width)", True), ("i / width * width * 4", False)]
)
async def test_the_gate_tells_whether_a_candidate_follows_the_stride(compare, new, is_right):
    outcome = await compare(GATHER, ("i / width * (size_t)row_bytes", new))
    assert outcome.rejected != is_right, outcome.reason


def test_a_grid_that_is_folded_into_rows_is_traced_to_its_last_busy_block():
    body = "i += blockIdx.y * gridDim.x * 64; if (i < n) y[i] = x[i / width * pitch + i % width];"
    build = built(kernel("const float* x, float* y, int n, int width, int pitch", body, "dim3(500, n / 32000 + 1)"))
    assert build.plan.is_traced
    for n in (32_000 * 300 + 9000, 32_000 * 41 + 20_001):
        assert min(sizes(build, n=n, width=7, pitch=7)) >= n


LOWER = """
__global__ void lower(const float* x, float* y, int cols, int rows, int x_pitch, int y_pitch) {
    int row = blockIdx.x;
    for (int i = threadIdx.x; i < row; i += 64) y[row * y_pitch + i] = x[row * x_pitch + i];
    for (int i = threadIdx.x + row; i < cols; i += 64) y[row * y_pitch + i] = 0;
}
void run(const float* x, float* y, int cols, int rows, int x_pitch, int y_pitch) {
    lower<<<rows, 64>>>(x, y, cols, rows, x_pitch, y_pitch);
}
"""


@pytest.fixture
def always_traced(monkeypatch):
    """As for a kernel with a dozen dimensions."""
    monkeypatch.setattr("kopt_daemon.workload.buffers._MOST_FITTED", 0)


def test_no_shape_is_chosen_at_which_rows_outgrow_their_layout_and_collide(always_traced):
    space = ShapeSpace(built(LOWER), CPU)
    shapes = [space.nearest(each) for each in (space.round(), *space.small())]
    assert len({tuple(each.values()) for each in shapes}) > 15
    assert all(each["y_pitch"] >= max(each["cols"], each["rows"] - 2) for each in shapes if each["rows"] > 1)


def test_a_stride_in_bytes_whose_count_is_a_constant_keeps_items_apart(always_traced):
    text = """
__global__ void triples(float* y, int n, int inner, int outer) {
    int i = blockIdx.x * 64 + threadIdx.x;
    if (i < n) for (int j = 0; j < 3; ++j) y[i * outer + j * inner] = i + j;
}
void run(float* y, int n, int nb0, int nb1) { triples<<<(n + 63) / 64, 64>>>(y, n, nb0 / 4, nb1 / 4); }
"""
    space = ShapeSpace(built(text), CPU)
    for shape in map(space.nearest, (space.awkward(), space.round())):
        items = {i * (shape["nb1"] // 4) + j * (shape["nb0"] // 4) for i in range(shape["n"]) for j in range(3)}
        assert len(items) == 3 * shape["n"]


def test_a_layout_may_divide_by_a_size_that_the_search_takes_to_zero():
    array = Array("x", "4 + (ceil_div(n, m) - 1) * ld * 4", (StridedAxis("ld", Fraction(4)),))
    assert not array.overlaps({"n": 8, "m": 0, "ld": 1})
    assert array.overlaps({"n": 8, "m": 2, "ld": 0})


def test_a_padding_that_moves_whole_rows_is_not_timed_as_a_stride(always_traced):
    body = "if (i < n) y[i] = x[i + p0 * n];"
    build = built(kernel("const float* x, float* y, int n, int p0", body, "(n + 63) / 64"))
    assert ShapeSpace(build, CPU).full(2**30)["p0"] == 1
