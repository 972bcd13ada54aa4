"""Optimizes the example kernels at their listed shapes: each speedup and its seconds, then the geometric mean.

python -m benchmarks.optimizer [KERNEL...] [--replay DIR] [--remember] [--seconds N] [--no-sanitizer] [--keep DIR]
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import EXAMPLES, open_device, prepare, shapes_of, table
from kopt_daemon.executors.base import Executor
from kopt_daemon.llm.providers import open_provider
from kopt_daemon.model.events import Event
from kopt_daemon.model.run import Run
from kopt_daemon.model.settings import Budget, ModelSettings, Settings
from kopt_daemon.optimize.journal import gain
from kopt_daemon.optimize.search import optimize
from kopt_daemon.store.store import Store

_NEAR_THE_BEST = 0.95


async def measure(row: dict[str, str], settings: Settings, executor: Executor, store: Store, keep: Path | None) -> Run:
    started, log = time.monotonic(), []

    def report(event: Event) -> None:
        log.append(f"{time.monotonic() - started:6.2f} {event.model_dump_json(exclude={'run_id', 'offer'})}\n")

    original = await prepare(executor, EXAMPLES / row["kernel"])
    provider = open_provider(settings.llm, None)
    run = await optimize(original, shapes_of(original, row["shapes"]), settings, executor, store, provider, report)
    seconds = time.monotonic() - started
    bar = _NEAR_THE_BEST * (run.speedup or 1.0)
    reached = next(version.number for version in await store.versions(run.run_id) if gain(version) >= bar)
    print(
        f"{row['kernel']:20}{run.speedup or 1:8.2f}x{seconds:7.1f} s{run.trials:5} trials, "
        f"near its best at {reached:<4}{run.offer.method if run.offer else run.verdict}",
        flush=True,
    )
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
        (keep / f"{row['kernel']}.log").write_text("".join(log) + (run.patch or ""))
    return run


async def main(options: argparse.Namespace) -> None:
    llm = ModelSettings(provider="replay", folder=options.replay) if options.replay else ModelSettings()
    settings = Settings(sanitizer=not options.no_sanitizer, llm=llm, budget=Budget(seconds=options.seconds))
    examples = {Path(row["kernel"]).stem: row for row in table(EXAMPLES)}
    speedups = []
    with tempfile.TemporaryDirectory() as folder:
        async with open_device(options.device) as executor:
            print(executor.facts.name)
            for name in options.kernels or examples:
                row, store = examples[name], Store(Path(folder, f"{'all' if options.remember else name}.sqlite"))
                try:
                    run = await measure(row, settings, executor, store, options.keep)
                finally:
                    await store.close()
                if row["best_us"] != row["draft_us"]:
                    speedups.append(run.speedup or 1.0)
    if speedups:
        print(f"geometric mean of {len(speedups)} improvable kernels: {statistics.geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", help="such as transpose (default: all)")
    parser.add_argument("--device", default="0")
    parser.add_argument("--replay", metavar="DIR", help="also play the model replies of this folder")
    parser.add_argument("--remember", action="store_true", help="let later kernels use what earlier ones taught")
    parser.add_argument("--seconds", type=float, help="the search's time budget for each kernel")
    parser.add_argument("--no-sanitizer", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write each kernel's trials and patch here")
    asyncio.run(main(parser.parse_args()))
