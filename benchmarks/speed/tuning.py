"""Checked variants a second: `kopt sweep` against Kernel Tuner, on the same two spaces."""

import os
import re
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

from benchmarks.speed.figures import BenchmarkError, Figures, Plan
from benchmarks.speed.spaces import SIDE, SPACES, Space
from benchmarks.speed.watched import RUNNER, WORKER, Tally, kopt, peer, private_home, unseen, watched_daemon


@dataclass(frozen=True)
class _Swept:
    variants: int
    begun: float
    ended: float
    """Seconds from the command's start to its last variant's verdict."""
    whole: float
    tally: Tally


async def tuning(plan: Plan, figures: Figures) -> None:
    ours: dict[str, _Swept] = {}
    async with private_home() as work, watched_daemon() as tally:
        for space in SPACES:
            first = await _sweep(space, work, 0, plan, tally)
            ours[space.name] = swept = await _sweep(space, work, 1, plan, tally)
            name, least = f"{space.name}, {swept.variants} variants", 20 if space is SPACES[0] else None
            figures.add(f"{name}: kopt, warm, to the last verdict", swept.variants / swept.ended, "/s", least=least)
            steps = swept.tally.profile(RUNNER, WORKER) | {"before the sweep": swept.begun}
            figures.profile(f"its {swept.ended:.2f} s, in which compiles overlap", steps)
            figures.add(f"{name}: with the winner's whole gate and nvcc build", swept.variants / swept.whole, "/s")
            state = "a new daemon" if space is SPACES[0] else "a new kernel"
            figures.add(f"{name}: to the last verdict, for {state}", first.variants / first.ended, "/s")
    if not find_spec("kernel_tuner"):
        raise BenchmarkError("Kernel Tuner is missing. Run `pip install kernel_tuner`.")
    # Neither tuner may take a binary from an earlier run.
    with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, CUPY_CACHE_DIR=empty, CUDA_CACHE_PATH=empty):
        results = await peer("peer_kernel_tuner")
    for space in SPACES:
        swept, theirs = ours[space.name], results[space.name]
        rate = theirs["variants"] / theirs["seconds"]
        figures.add(f"{space.name}, {theirs['variants']} variants: Kernel Tuner with its answer check", rate, "/s")
        figures.profile(f"its {theirs['seconds']:.2f} s, through {theirs['backend']}", theirs["steps"])
        figures.add(f"{space.name}: kopt's rate over that", swept.variants / swept.ended / rate, "x", least=space.lead)


async def _sweep(space: Space, work: Path, number: int, plan: Plan, tally: Tally) -> _Swept:
    file = work / space.file.name
    file.write_text(unseen(space.file.read_text(), number))
    moments: dict[str, tuple[float, Tally]] = {}

    def on_progress(line: str, seconds: float) -> None:
        # A finalist's version is reported a second time, after the whole gate.
        if match := re.match(r"Sweeping|v\d+ ", line):
            moments.setdefault(match[0], (seconds, tally.copy()))

    tally.clear()
    flags = ("--shapes", f"{SIDE}^2", "--where", f"{'*'.join(space.block)} <= 1024", "--device", plan.device)
    finished = await kopt("sweep", file, *flags, "--no-sanitizer", on_progress=on_progress)
    rows = finished.data["sweep"]["combinations"]
    if unchecked := [row for row in rows if row["screening"] and row["verdict"] in (None, "wrong", "invalid")]:
        raise BenchmarkError(f"{len(unchecked)} variants of {file.name} did not pass, such as {unchecked[0]}")
    ended, spent = [*moments.values()][-1]
    return _Swept(len(rows), moments["Sweeping"][0], ended, finished.seconds, spent)
