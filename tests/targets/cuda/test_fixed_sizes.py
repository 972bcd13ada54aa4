"""Kernels whose sizes are constants, so that they have no small shape."""

import pytest

from benchmarks.harness import prepare
from kopt_daemon.core.errors import InputError, UnavailableError
from kopt_daemon.devices.device_lock import Priority
from kopt_daemon.targets.cuda.shape_search import ShapeSearch, thread_count

pytestmark = pytest.mark.asyncio(loop_scope="module")

SAMPLING = """
#define N {size}
__global__ void sample(const float* x, float* y) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = 2.0f * x[(size_t)i * (N / 1024)];
}}
void launch(const float* x, float* y) {{ sample<<<8, 128>>>(x, y); }}
"""


async def test_a_large_one_is_verified_at_its_own_size(compare, executor):
    kernel = SAMPLING.format(size=1 << 25 if executor.facts.is_gpu else 9 << 18)
    assert not (await compare(kernel, ("2.0f * ", "2 * "))).rejected
    assert (await compare(kernel, ("2.0f * ", "(i == 1023 ? 3.0f : 2.0f) * "))).verdict == "wrong"


async def test_one_that_the_device_cannot_hold_is_no_fault_of_the_input(compare):
    with pytest.raises(UnavailableError, match=r"At its smallest, `sample` needs more than [\d,]+ MiB"):
        await compare(SAMPLING.format(size="(1ll << 36)"))


async def test_one_that_is_too_slow_for_the_cpu_device_asks_for_a_gpu(compare, executor, monkeypatch):
    if executor.facts.is_gpu:
        pytest.skip("a GPU takes the time")
    monkeypatch.setattr("kopt_daemon.targets.cuda.shape_search._LARGE_CPU_SECONDS", 1)
    slow = SAMPLING.format(size=9 << 18).replace("y[i] =", "for (int k = 0; k < 1 << 30; ++k) y[i] +=")
    slow = slow.replace("__global__", "// kopt: arg x[N]; y[1024]\n__global__")
    with pytest.raises(UnavailableError, match=r"too much to verify on the CPU device\. Use a GPU"):
        await compare(slow)


async def test_an_original_that_faults_is_told_how(compare):
    kernel = """
__global__ void copy(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    y[i] = x[i];
    assert(x[i] > 1e30f);
}
void launch(const float* x, float* y, int n) { copy<<<(n + 127) / 128, 128>>>(x, y, n); }
"""
    with pytest.raises(InputError, match=r"`copy` itself fails at n=\d+: .*assert"):
        await compare(f"#include <cassert>{kernel}")


POWER_OF_TWO = """
__global__ void tally(unsigned* total, size_t length) {
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < length) atomicAdd(total, 3u);
}
void launch(unsigned* total, int bits) {
    size_t length = (size_t)1 << bits;
    tally<<<(length + 255) / 256, 256>>>(total, length);
}
"""


async def test_a_size_that_is_an_exponent_stays_affordable(executor, tmp_path):
    (path := tmp_path / "tally.cu").write_text(POWER_OF_TWO)
    build = (await prepare(executor, path)).builds[0]
    (card,) = await executor.pool.list_cards()
    async with card._device(Priority.VERDICT):
        search = ShapeSearch(card._runner, await card._runnable(build))
        launch = await search.approach({"bits": 38}, search.long_budget)
    assert 256 < thread_count(launch) < 2**38
