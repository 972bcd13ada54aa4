"""A kernel that writes only where its data equals an argument is planned, and verified where it does."""

import pytest

from tests.workload.planned import built

MASKED = """__global__ void masked(int n, float* x, TYPE key, const TYPE* mask, float scale) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && mask[i] == key) x[i] *= scale;
}
void run(int n, float* x, TYPE key, const TYPE* mask, float scale) {
    masked<<<(n + 63) / 64, 64>>>(n, x, key, mask, scale);
}
"""


def test_a_store_behind_an_integer_key_has_an_extent():
    assert [each.extent for each in built(MASKED.replace("TYPE", "int")).plan.buffers] == ["n", "n"]


@pytest.mark.asyncio(loop_scope="module")
async def test_a_store_behind_a_float_key_is_verified(compare):
    text = MASKED.replace("TYPE", "float")
    assert not (await compare(text, ("x[i] *= scale", "x[i] = scale * x[i]"))).rejected
    assert (await compare(text, ("mask[i] == key", "mask[i] >= key"))).verdict == "wrong"
