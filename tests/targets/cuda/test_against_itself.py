"""Originals that a sampled trace or a single repeat misjudges. Each must pass against itself."""

import numpy as np
import pytest

from kopt_daemon.core.device import CPU
from kopt_daemon.targets.cuda.candidate import prepare_candidate
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.shapes import ShapeSpace
from tests.workload.capture.made import capture, prepare
from tests.workload.planned import built, prepared

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]

CLEAR = """
__global__ void clear(float* x, int n) { int i = blockIdx.x * 64 + threadIdx.x; if (i < n) x[i] = 0; }
void run(float* x, int n) { clear<<<(n + 63) / 64, 64>>>(x, n); }
"""
# With an odd `n`, the last thread reads a word that nobody wrote.
EVEN_ONLY = """
__global__ void swap(const float* x, float* y, int n) {
    __shared__ float row[64];
    int i = blockIdx.x * 64 + threadIdx.x;
    if (i < n) row[threadIdx.x] = x[i];
    __syncthreads();
    if (i < n) y[i] = row[threadIdx.x ^ 1];
}
void run(const float* x, float* y, int n) { swap<<<(n + 63) / 64, 64>>>(x, y, n); }
"""
MIDDLE = """
__global__ void middle(const float* x, float* y) {
    int i = blockIdx.x * 64 + threadIdx.x;
    y[i] = x[blockIdx.x == 500 ? 9000 : threadIdx.x];
}
"""
GROUPED = """
__global__ void grouped(const float* x, float* y, int n, int c, int group) {
    int i = blockIdx.x * 64 + threadIdx.x;
    if (i < n) y[i] = x[i % (c / group)];
}
void run(const float* x, float* y, int n, int c, int group) { grouped<<<(n + 63) / 64, 64>>>(x, y, n, c, group); }
"""
COUNT = """
__global__ void count(const int* ids, float* sums, int n, int bins) {
    __shared__ float own[4096];
    __shared__ int staged[64];
    int i = blockIdx.x * 64 + threadIdx.x;
    for (int bin = threadIdx.x; bin < bins; bin += 64) own[bin] = 0;
    if (i < n) staged[threadIdx.x] = ids[i];
    __syncthreads();
    if (i < n && (i ^ 1) < n) atomicAdd(&own[staged[threadIdx.x ^ 1]], 1);
    __syncthreads();
    for (int bin = threadIdx.x; bin < bins; bin += 64) atomicAdd(&sums[bin], own[bin]);
}
void run(const int* ids, float* sums, int n, int bins) { count<<<(n + 63) / 64, 64>>>(ids, sums, n, bins); }
"""


async def test_a_kernel_that_only_clears_is_verified(compare):
    assert not (await compare(CLEAR, ("= 0", "= 0.0f"))).rejected
    assert (await compare(CLEAR, ("i < n", "i + 1 < n"))).verdict == "wrong"


@pytest.mark.parametrize("executor", [pytest.param("0", marks=pytest.mark.gpu)], indirect=True)
async def test_a_size_at_which_the_original_reads_unset_shared_memory_does_not_count(compare):
    outcome = await compare(EVEN_ONLY, ("^ 1", "^ 1u"))
    assert not outcome.rejected, outcome.reason


async def test_a_fixed_grid_whose_last_blocks_are_idle_is_traced_to_its_last_busy_one():
    text = """__global__ void k(float* x) { int i = (blockIdx.y * 64 + blockIdx.x) * 256 + threadIdx.x;
        if (i < 498000) x[i] *= 2; }
        void run(float* x) { k<<<dim3(64, 500), 256>>>(x); }"""
    assert built(text).plan.buffers[0].extent == "498000"


async def test_a_part_that_only_some_data_reaches_is_allocated_as_the_host_does():
    text = """__global__ void k(float* x) { if (x[threadIdx.x] == 7) x[64 + threadIdx.x] = 1; x[threadIdx.x] += 1; }
        void run() { float* x; cudaMalloc(&x, 128 * sizeof(float)); k<<<1, 64>>>(x); }"""
    assert built(text).plan.buffers[0].extent == "128"


async def test_a_struct_that_only_the_including_file_defines_is_the_same_in_a_candidate(tmp_path):

    (tmp_path / ".git").mkdir()
    (tmp_path / "main.cu").write_text(
        'struct Row { float* x; };\n#include "k.cu"\nvoid run(Row row, int n) { k<<<n, 1>>>(row); }'
    )
    (tmp_path / "k.cu").write_text(text := "__global__ void k(Row row) { row.x[blockIdx.x] = 1; }")
    assert prepare_candidate(prepared(text, tmp_path, "k.cu"), text).builds


@pytest.mark.parametrize("executor", ["cpu"], indirect=True)
class TestCaptured:
    async def test_an_allocation_is_kept_whole_where_the_trace_samples_the_grid(self, executor, tmp_path):
        (tmp_path / "k.cu").write_text(MIDDLE)
        capture(tmp_path, "_Z6middlePKfPf", 1000, 64, [np.ones(9001, "f4"), np.ones(64000, "f4")])
        (build,) = (await prepare(executor, tmp_path / "k.cu", "middle")).builds
        assert bind(build, {}).buffers[0].count == 9001

    async def test_indices_stay_below_the_dimension_that_they_reach(self, executor, tmp_path):
        (tmp_path / "k.cu").write_text(COUNT)
        arguments = [np.arange(640, dtype="i4") % 20, np.zeros(20, "f4"), 640, 20]
        capture(tmp_path, "_Z5countPKiPfii", 10, 64, arguments)
        build = (await prepare(executor, tmp_path / "k.cu", "count")).builds[0]
        assert build.plan.buffers[0].values.high == "bins"


async def test_a_shape_at_which_an_index_divides_by_zero_is_not_used():
    space = ShapeSpace(built(GROUPED), CPU)
    assert space.launch({"n": 64, "c": 8, "group": 4})
    assert space.launch({"n": 64, "c": 3, "group": 4}) is None
