"""Bit patterns that a case plants in a buffer reach the original, the truth and the candidate alike."""

import pytest

from benchmarks.harness import prepare
from kopt_daemon.core.outcome import GateOptions
from kopt_daemon.devices.device_lock import Priority
from kopt_daemon.gate.rejection import RejectedError
from kopt_daemon.targets.cuda.verification import Verifier

pytestmark = pytest.mark.asyncio(loop_scope="module")

STEP = """
__global__ void step(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] - x[max(i - 1, 0)];
}
void launch(const float* x, float* y, int n) { step<<<(n + 127) / 128, 128>>>(x, y, n); }
"""
PATTERN = 0x45A98F00
"""5425.875"""


async def test_neighbours_hold_the_planted_value(executor, tmp_path):
    (path := tmp_path / "step.cu").write_text(STEP)
    original = await prepare(executor, path)
    edited = STEP.replace("y[i] =", "y[i] = i && x[i] == 5425.875f && x[i - 1] == x[i] ? 1e3f :")
    (card,) = await executor.pool.list_cards()
    candidate = await card._runnable((await executor.prepare_candidate(original, edited)).builds[0])
    async with card._device(Priority.VERDICT):
        baseline = await card._baseline(original.builds[0], original.kernel)
        planted = baseline.cases[0].model_copy(update={"planted": {"x": (0, PATTERN)}})
        assert await baseline.expect(planted), "the truth must see the same values"
        await Verifier(baseline, candidate, 0).check_all(baseline.cases[:1])
        with pytest.raises(RejectedError, match=r"x often 0 or 5425\.875"):
            await Verifier(baseline, candidate, 0).check_all([planted])


async def test_generators_wait_for_the_first_whole_trial(executor, tmp_path):
    (path := tmp_path / "step.cu").write_text(STEP.replace("128", "64"))
    original = await prepare(executor, path)
    (card,) = await executor.pool.list_cards()
    counts = []
    for screening in (True, False, False):
        assert not (await executor.judge(original, original, GateOptions(screening=screening, timed=False))).rejected
        counts.append(len((await card._baseline(original.builds[0], original.kernel)).cases))
    assert 2 == counts[0] < 10 < counts[1] == counts[2]
