"""A timed CUDA trial. The CPU device runs the kernels, and made-up times stand in for a GPU's."""

from unittest.mock import AsyncMock

import pytest

from kopt_daemon.core.outcome import Check
from kopt_daemon.targets.cuda.cases import generators
from kopt_daemon.targets.cuda.runner.messages import Samples
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.targets.cuda.timing import Timer
from kopt_daemon.targets.cuda.trial import CudaTrial
from tests.targets.cuda.test_gate import elementwise

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.parametrize("executor", ["cpu"], indirect=True)]


class MadeUpTimes:
    def __init__(self, runner, original_us=2000.0):
        self._runner, self._original_us = runner, original_us

    def foresee(self, _calls): ...

    async def call(self, seconds, method, *arguments):
        if method is not RunnerServer.sample:
            return await self._runner.call(seconds, method, *arguments)
        kernels, rounds, _warm = arguments
        return Samples(
            microseconds=tuple((self._original_us if name == "original" else 1000.0,) * rounds for name in kernels)
        )


async def test_a_faster_kernel_is_timed_twice_and_its_caveats_are_given(compare, monkeypatch):
    create = CudaTrial.__init__

    def with_timer(trial, baselines, candidate, probed, options, _timer, emulator):
        create(trial, baselines, candidate, probed, options, Timer(MadeUpTimes(baselines[0].runner), 900.0), emulator)

    monkeypatch.setattr(CudaTrial, "__init__", with_timer)
    outcome = await compare(elementwise("y[i] = x[i] * 2.0f;"), ("x[i] * 2.0f", "x[i] + x[i]"), shapes="n=1000")
    assert (outcome.verdict, outcome.speedup) == ("faster", 2.0)
    assert Check(name="second measurement", status="passed") in outcome.checks
    assert outcome.reason.startswith("2.00x the original's speed (interval 2.00 to 2.00; 2.00 ms to 1.00 ms at n=1000)")
    assert ". Note: this is at the launch floor" in outcome.reason
    assert ". Not run: " in outcome.reason


@pytest.mark.parametrize(("epsilon", "detail"), [(0.02, "skipped by --no-sanitizer"), (1.5, "it is not faster")])
async def test_only_a_faster_finalist_gets_as_far_as_the_sanitizer(compare, monkeypatch, epsilon, detail):
    create = CudaTrial.__init__

    def as_finalist(trial, baselines, candidate, probed, options, _timer, emulator):
        options = options.model_copy(update={"for_offer": True, "epsilon": epsilon, "sanitizer": False})
        create(trial, baselines, candidate, probed, options, Timer(MadeUpTimes(baselines[0].runner), 900.0), emulator)

    monkeypatch.setattr(CudaTrial, "__init__", as_finalist)
    monkeypatch.setattr(CudaTrial, "check_further", CudaTrial._sanitize)
    monkeypatch.setattr(CudaTrial, "_require_bounds_check", lambda _trial, _check: None)
    outcome = await compare(elementwise("y[i] = x[i] * 2.0f;"), ("x[i] * 2.0f", "x[i] + x[i]"), shapes="n=1000")
    assert Check(name="compute-sanitizer", status="not run", detail=detail) in outcome.checks


@pytest.mark.parametrize(("steps", "verdict"), [(10, "faster"), (1500, "same")])
async def test_a_small_gain_counts_only_for_short_code(compare, monkeypatch, steps, verdict):
    create = CudaTrial.__init__

    def with_timer(trial, baselines, candidate, probed, options, _timer, emulator):
        timer = Timer(MadeUpTimes(baselines[0].runner, 1040.0), 1.0)
        create(trial, baselines, candidate, probed, options, timer, emulator)

    monkeypatch.setattr(CudaTrial, "__init__", with_timer)
    monkeypatch.setattr(generators, "GENERATORS", ())
    monkeypatch.setattr(CudaTrial, "check_further", AsyncMock())
    loop = f"\n#pragma unroll\nfor (int at = 0; at < {steps}; ++at) value = (value ^ value >> 3) * 31u + at;"
    kernel = elementwise(f"unsigned value = x[i]; {loop} y[i] = value;", element="unsigned")
    assert (await compare(kernel, shapes="n=100")).verdict == verdict
