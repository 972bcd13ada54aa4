"""What a trial costs if it changes host code, and if it changes only a kernel: `python -m benchmarks.host_trials`."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Callable

from benchmarks.cases import CASES
from benchmarks.harness import open_device, prepare
from kopt_daemon.core.outcome import GateOptions, Outcome
from kopt_daemon.core.shape import WeightedShape

CASE = CASES / "two-kernels-workspace"
OPTIONS = GateOptions(shapes=(WeightedShape(shape={"n": 1 << 18}),), sanitizer=False)


async def measure(device: str, count: int) -> None:
    old, new = ((CASE / name).read_text() for name in ("original.cu", "candidate.cu"))
    # No text comes twice, in this run or an earlier one, so no build is cached.
    marks = iter(range(time.time_ns() % 10**6, 2 * 10**6))
    edits: dict[str, Callable[[], str]] = {
        "kernel": lambda: old.replace("i < n;", f"i < n + 0 * {next(marks)};"),
        "host code": lambda: new.replace("256 * sizeof(float)", f"256 * sizeof(float) + {next(marks)}"),
    }
    async with open_device(device) as executor:
        original = await prepare(executor, CASE / "original.cu")
        for name, edit in edits.items():
            builds, trials = [], []
            for _ in range(count + 1):
                started = time.monotonic()
                candidate = await executor.prepare_candidate(original, edit())
                builds.append(time.monotonic() - started)
                if isinstance(candidate, Outcome):
                    raise SystemExit(candidate.reason)
                if (outcome := await executor.judge(original, candidate, OPTIONS)).rejected:
                    raise SystemExit(outcome.reason)
                trials.append(time.monotonic() - started)
            build, trial = (statistics.median(each[1:]) for each in (builds, trials))
            print(f"{executor.facts.name}, {name}: {trial:.2f} s ({build:.2f} to build); at first {trials[0]:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--trials", type=int, default=5)
    arguments = parser.parse_args()
    asyncio.run(measure(arguments.device, arguments.trials))
