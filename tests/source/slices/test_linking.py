"""Device functions that another translation unit defines."""

import pytest

from kopt_daemon.core.source import Project
from kopt_daemon.source.slices.slicing import dependency_stamp
from kopt_daemon.source.text.files import read_source
from tests.workload.capture.made import compare, prepare

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.parametrize("executor", ["cpu"], indirect=True)]

FILES = {
    "shapes.cuh": "#pragma once\nstruct Pair { float a, b; };\n__device__ float blend(Pair pair);\n",
    "kernel.cu": """#include "shapes.cuh"
#define WEIGHT 3
static __device__ float helper(float x) { return x * WEIGHT; }
__global__ void mix(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = blend({helper(x[i]), 1});
}
void launch(const float* x, float* y, int n) { mix<<<(n + 63) / 64, 64>>>(x, y, n); }
""",
    "shapes.cu": """#include "shapes.cuh"
#define WEIGHT 5
extern "C" __device__ float first(const float* values);
static __device__ float helper(float x) { return x + WEIGHT; }
__device__ float blend(Pair pair) { return first(&pair.a) * helper(pair.b); }
""",
    "first.cu": 'extern "C" __device__ float first(float* values) { return values[0]; }\n',
    "other.cu": "static __device__ float blend(int) { return 0; }\n",
}


@pytest.fixture
def kernel(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path / "kernel.cu"


async def test_each_unit_keeps_its_own_macros_and_static_names(executor, kernel):
    prepared = await prepare(executor, kernel)
    outcome = await compare(executor, prepared, ("blend({helper(x[i]), 1})", "helper(x[i]) * 6"))
    assert not outcome.rejected, outcome.reason
    assert (await compare(executor, prepared, ("blend({helper(x[i]), 1})", "helper(x[i]) * 4"))).verdict == "wrong"


async def test_a_linked_file_is_a_dependency_and_may_keep_no_state(executor, kernel):
    before = dependency_stamp(read_source(kernel), Project())
    kernel.with_name("first.cu").write_text(FILES["first.cu"].replace("values[0]", "-values[0]"))
    assert dependency_stamp(read_source(kernel), Project()) != before
    kernel.with_name("first.cu").write_text("__device__ float gain;\n" + FILES["first.cu"].replace("[0]", "[0] * gain"))
    prepared = await prepare(executor, kernel)
    assert not prepared.builds and "first" in prepared.reason
