"""Which cases run on the program's own contents, and with which cache they are timed."""

import numpy as np
import pytest

from kopt_daemon.targets.cuda.runner.messages import Samples
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.targets.cuda.timing import Timer
from kopt_daemon.targets.cuda.trial import CudaTrial
from tests.workload.capture.made import capture, compare, prepare

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.parametrize("executor", ["cpu"], indirect=True)]

LOOKUP = """
__global__ void lookup(const float* table, const float* places, float* out, int n) {
    int i = blockIdx.x * 32 + threadIdx.x;
    if (i < n) out[i] = table[(int)places[i] - 1000];
}
"""
SCALE = """
__global__ void scale(const float* in, const int* counts, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = in[i] * 2 + counts[i];
}
"""
LAUNCH = "void run(float* in, int* counts, float* out, int n) { scale<<<(n + 31) / 32, 32>>>(in, counts, out, n); }"
SAME = ("in[i] * 2", "2 * in[i]")


def scale_launch(n, value, **fields):
    return -(-n // 32), 32, [np.full(n, value, "f4"), np.zeros(n, "i4"), np.zeros(n, "f4"), n], fields


def capture_scale(folder, *launches, **options):
    (grid, block, arguments, fields), *others = launches
    capture(folder, "_Z5scalePKfPKiPfi", grid, block, arguments, others=others, **fields, **options)


async def test_captured_and_fresh_contents_are_both_verified(executor, write, tmp_path):
    """The capture has only the first 16 of each buffer's 64 elements."""
    path = write(SCALE.replace("* out", "* __restrict__ out"))
    capture_scale(tmp_path, scale_launch(64, 1000 + 1.5 * np.arange(64)), saved=64)
    prepared = await prepare(executor, path)
    assert not (await compare(executor, prepared, SAME)).rejected
    outcome = await compare(executor, prepared, ("* 2", "* (2 + (i == 41 && in[i] == in[0] + 1.5f * (i % 16)))"))
    assert outcome.verdict == "wrong" and "captured inputs" in outcome.reason


async def test_constant_captured_contents_hide_no_mistake(executor, write, tmp_path):
    path = write(SCALE.replace("* out", "* __restrict__ out"))
    capture_scale(tmp_path, scale_launch(64, 1))
    prepared = await prepare(executor, path)
    for edit in [("in[i]", "in[0]"), ("counts[i]", "counts[0]")]:
        assert (await compare(executor, prepared, edit)).verdict == "wrong", edit


async def test_only_the_floats_that_the_original_needs_stay_as_captured(executor, write, tmp_path):
    path, places = write(LOOKUP), np.arange(64, dtype="f4") * 3 % 50 + 1000
    capture(tmp_path, "_Z6lookupPKfS0_Pfi", 2, 32, [np.ones(50, "f4"), places, np.zeros(64, "f4"), 64])
    prepared = await prepare(executor, path)
    assert not (await compare(executor, prepared, ("out[i] =", "*(out + i) ="))).rejected
    assert (await compare(executor, prepared, ("(int)places[i] - 1000", "i % 50"))).verdict == "wrong"


@pytest.mark.parametrize("length", [64, 100], ids=["at the allocation's end", "inside it"])
async def test_the_end_of_a_range_stays_with_its_start(executor, write, tmp_path, length):
    path = write(
        "__global__ void twice(float* first, float* last) {\n"
        "    for (float* each = first + threadIdx.x; each < last; each += 32) *each *= 2;\n}"
    )
    values = np.ones(length, "f4")
    capture(tmp_path, "_Z5twicePfS_", 1, 32, [values, (values, 256)])
    prepared = await prepare(executor, path)
    assert not (await compare(executor, prepared, ("*= 2", "+= *each"))).rejected
    assert (await compare(executor, prepared, ("< last", "< last - 1"))).verdict == "wrong"


async def test_a_buffer_that_only_some_contents_reach_keeps_its_size(executor, write, tmp_path):
    path = write(
        "struct Cells { const int *kinds, *extra; int* out; };\n"
        "__global__ void rare(Cells c) { int i = threadIdx.x; c.out[i] = c.kinds[i] == 7 ? c.extra[i] : 1; }"
    )
    kinds = np.arange(32, dtype="i4")
    capture(tmp_path, "_Z4rare5Cells", 1, 32, [[kinds, kinds + 5, np.zeros(32, "i4")]])
    prepared = await prepare(executor, path)
    assert (await compare(executor, prepared, ("c.extra[i]", "c.extra[0]"))).verdict == "wrong"


async def test_floats_behind_a_void_pointer_are_drawn_afresh(executor, write, tmp_path):
    path = write(
        "__global__ void halve(const void* in, float* out) { out[threadIdx.x] = ((float*)in)[threadIdx.x] / 2; }"
    )
    capture(tmp_path, "_Z5halvePKvPf", 1, 32, [np.ones(32, "f4"), np.zeros(32, "f4")])
    assert (await compare(executor, await prepare(executor, path), ("in)[threadIdx.x]", "in)[0]"))).verdict == "wrong"


class Stopwatch:
    """Takes 20 µs with a cold cache and 10 with a warm one."""

    def __init__(self, runner):
        self._runner, self.info = runner, runner.info

    def foresee(self, _calls): ...

    async def call(self, seconds, method, *arguments):
        if method is not RunnerServer.sample:
            return await self._runner.call(seconds, method, *arguments)
        kernels, rounds, warm = arguments
        return Samples(microseconds=tuple((10.0 if warm else 20.0,) * rounds for _ in kernels))


async def test_each_launch_is_timed_on_its_own_contents_and_cache(executor, write, tmp_path, monkeypatch):
    create, timed, sample = CudaTrial.__init__, {}, Timer._sample

    def with_timer(trial, baselines, candidate, probed, options, _timer, *others):
        create(trial, baselines, candidate, probed, options, Timer(Stopwatch(baselines[0].runner), 3.0), *others)

    async def noting(timer, case, *arguments):
        timed[case.launch.shape["n"]] = case.as_captured and np.fromfile(case.launch.buffers[0].captured.path, "f4")[0]
        return await sample(timer, case, *arguments)

    monkeypatch.setattr(CudaTrial, "__init__", with_timer)
    monkeypatch.setattr(Timer, "_sample", noting)
    path = write(SCALE + LAUNCH)
    # With the events' 2 µs, the first takes 12 µs a launch and the second 16.
    capture_scale(
        tmp_path, scale_launch(100, 7, nanoseconds=50_000, count=5), scale_launch(40, 9, nanoseconds=28_000, count=2)
    )
    outcome = await compare(executor, await prepare(executor, path), SAME)
    assert timed == {100: 7, 40: 9}
    assert [each.original.median_us for each in outcome.shapes] == [10, 20]
    assert "warm L2" in outcome.reason
