"""Arguments that hold arrays: the project's own structs, and PyTorch's accessors."""

import pytest

from kopt_daemon.workload.dimensions import given_shapes
from tests.workload.planned import built

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]

WEIGHTS = """
struct Mix { int n; float weights[2]; };
__global__ void mix(const float* x, float* y, Mix m) {
    int i = blockIdx.x * 256 + threadIdx.x;
    if (i < m.n) y[i] = m.weights[0] * x[i] + m.weights[1];
}
void run(const float* x, float* y, Mix m) { mix<<<(m.n + 255) / 256, 256>>>(x, y, m); }
"""
ACCESSORS = """
#include <torch/extension.h>
template <class T> using Matrix = torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits>;
__global__ void scale(Matrix<float> x, torch::PackedTensorAccessor64<float, 1> by) {
    for (int c = threadIdx.x; c < x.size(1); c += blockDim.x) x[blockIdx.x][c] *= by[c];
}
void run(torch::Tensor x, torch::Tensor by) {
    const auto rows = x.size(0);
    auto factors = by.packed_accessor64<float, 1>();
    scale<<<rows, 64>>>(x.packed_accessor32<float, 2, torch::RestrictPtrTraits>(), factors);
}
"""


async def test_each_item_of_an_array_in_a_struct_has_its_own_value(compare):
    assert not (await compare(WEIGHTS, ("m.weights[0] * x[i]", "x[i] * m.weights[0]"))).rejected
    assert (await compare(WEIGHTS, ("m.weights[1]", "m.weights[0]"))).verdict == "wrong"


async def test_a_type_that_is_defined_in_a_struct_is_no_field():
    text = WEIGHTS.replace("int n;", "enum Mode { FAST } mode; struct Unused { int a; }; int n;")
    assert [each.name for each in built(text).plan.slots][2:4] == ["m.mode", "m.n"]


async def test_an_accessor_is_verified_with_strides_that_are_not_contiguous(compare):
    assert not (await compare(ACCESSORS, ("by[c]", "by.data()[c * by.stride(0)]"))).rejected
    assert (await compare(ACCESSORS, ("by[c]", "by.data()[c]"))).verdict == "wrong"


async def test_an_accessor_is_contiguous_unless_its_strides_are_given():
    plan = built(ACCESSORS).plan
    (given,) = given_shapes(plan, "rows=5,x_size_1=7")
    assert given.shape == {"rows": 5, "x_size_1": 7, "x_stride_0": 7, "x_stride_1": 1, "by_stride_0": 1}
    assert any("does not read are 0" in note.text for note in plan.caveats)
