"""kopt's speed targets, beside its peers, with where the time goes: `python -m benchmarks.speed [PART...]`.

The parts run one after another, so that none disturbs another. The exit status is 1 if a target is missed or a part
fails. `compare` needs torch, nvcc and ninja; `tuning` needs `pip install kernel_tuner`.
"""

import argparse
import asyncio
import io
import json
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.speed import candidates, growth, saving, starting, tuning
from benchmarks.speed.figures import BenchmarkError, Figures, Plan

PARTS = {
    "start": starting.starting,
    "sources": growth.sources,
    "build": candidates.build,
    "compare": candidates.compare,
    "tuning": tuning.tuning,
    "save": saving.saving,
    "buffers": growth.buffers,
}


def measure(name: str, plan: Plan) -> bool:
    print(f"\n== {name}")
    figures, started, failure = Figures(), time.monotonic(), None
    try:
        asyncio.run(PARTS[name](plan, figures))
    except Exception as error:
        failure = str(error) if isinstance(error, BenchmarkError) else traceback.format_exc()
        print(f"FAILED: {failure}")
    print(f"({time.monotonic() - started:.0f} s)")
    (plan.keep / f"{name}.json").write_text(json.dumps({"figures": figures.rows, "failure": failure}, indent=2))
    return not (failure or figures.missed)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; the first three need no GPU")
    parser.add_argument("--device", default="0")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for each part's JSON, and load_inline's build")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part `{unknown[0]}`. Choose from: {', '.join(PARTS)}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no daemon is left holding the GPU.
    with tempfile.TemporaryDirectory() as scratch:
        plan = Plan(options.device, options.repeats, (options.keep or Path(scratch)).absolute())
        plan.keep.mkdir(parents=True, exist_ok=True)
        passed = [measure(name, plan) for name in options.parts or PARTS]
    return 0 if all(passed) else 1


raise SystemExit(main())
