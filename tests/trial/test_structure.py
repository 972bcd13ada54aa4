"""Kernels whose buffers or sizes hang together: sparse rows, padded lengths, groups, tensors' rows, and structs."""

import pytest

from kopt_daemon.model.device import CPU
from kopt_daemon.trial.shapes import typical_launch
from tests.trial.planned import built, prepared

gate = pytest.mark.asyncio(loop_scope="module")

SPARSE = """
__global__ void product(const int* starts, const int* at, const float* x, float* y, int rows, int nnz, int cols) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    float sum = 0;
    for (int k = starts[row]; k < starts[row + 1]; ++k) sum += x[at[k]];
    y[row] = sum;
}
void launch(const int* starts, const int* at, const float* x, float* y, int rows, int nnz, int cols) {
    product<<<(rows + 31) / 32, 32>>>(starts, at, x, y, rows, nnz, cols);
}
"""
GROUPED = """
__global__ void pool(const float* v, const int* lengths, float* y, int heads, int groups, int padded) {
    int b = blockIdx.y, h = blockIdx.x, g = h / (heads / groups);
    float sum = 0;
    for (int s = 0; s < lengths[b]; ++s) sum += v[(b * padded + s) * groups + g];
    y[b * heads + h] = sum;
}
void launch(const float* v, const int* lengths, float* y, int batch, int heads, int groups, int padded) {
    pool<<<dim3(heads, batch), 1>>>(v, lengths, y, heads, groups, padded);
}
"""
TENSOR = """#include <torch/extension.h>
template <class T>
__global__ void negate(const T* x, T* y, int width) {
    for (int i = threadIdx.x; i < width; i += blockDim.x) y[blockIdx.x * width + i] = -x[blockIdx.x * width + i];
}
void run(torch::Tensor x, torch::Tensor y) {
    int width = x.size(-1), tokens = x.numel() / width;
    AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "run", [&] {
        negate<scalar_t><<<tokens, 32>>>(x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), width);
    });
}
"""


def extents(build):
    return {buffer.name: buffer.extent for buffer in build.plan.buffers}


def test_offsets_end_at_the_parameter_that_counts_the_entries():
    build = built(SPARSE)
    assert extents(build) == {"starts": "rows + 1", "at": "nnz", "x": "cols", "y": "rows"}
    assert build.plan.buffers[0].values.offsets
    shape = typical_launch(build, CPU).shape
    assert shape["nnz"] >= 2**24 and 8 <= shape["nnz"] / shape["rows"] <= 64


@gate
@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("k < starts[row + 1]", "k != (row + 1 < rows ? starts[row + 1] : nnz)", "correct"),
        ("float sum = 0;", "float sum = 0; if (starts[row] == starts[row + 1]) return;", "wrong"),
        ("k < starts[row + 1]", "k < min(starts[row + 1], starts[row] + 512)", "wrong"),
    ],
    ids=["sorted to the end", "empty rows", "long rows"],
)
async def test_sparse_rows_are_verified(compare, old, new, verdict):
    outcome = await compare(SPARSE, (old, new))
    assert outcome.rejected == (verdict == "wrong"), outcome.reason


def test_offsets_can_be_annotated():
    text = "// kopt: arg starts[rows + 1] = offsets(0, 4 * rows)" + SPARSE
    assert extents(built(text))["at"].replace(" ", "") in ("4*rows", "rows*4")
    assert "offsets are integers" in prepared("// kopt: arg x = offsets(0, rows)" + SPARSE).reason


def test_lengths_fill_a_padded_row_and_heads_come_in_groups():
    plan = built(GROUPED).plan
    assert plan.buffers[1].values.high == "padded + 1"
    assert "heads % groups == 0" in plan.assumptions


def test_a_tensor_holds_whole_rows_of_each_dispatched_type():
    builds = prepared(TENSOR).builds
    assert [build.instance for build in builds] == ["negate<float>", "negate<at::Half>", "negate<double>"]
    assert extents(builds[0])["x"] == "width * x_rows"


def test_a_dispatched_type_that_kopt_cannot_compile_is_named():
    result = prepared(TENSOR.replace("-x[blockIdx.x * width + i]", "x[blockIdx.x * width + i] * 0.5f"))
    assert [build.instance for build in result.builds] == ["negate<float>", "negate<double>"]
    assert "at::Half" in result.findings[0].message
