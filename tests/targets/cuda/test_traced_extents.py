"""Where no formula gives a buffer's extent, a trace at each shape does, and no relation between sizes is assumed."""

import pytest

from kopt_daemon.core.device import CPU
from kopt_daemon.workload.binding import bind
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
