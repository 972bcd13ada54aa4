"""A new candidate: the whole `kopt compare` command, against building it with `load_inline` and checking it."""

import json
import os
import statistics

from benchmarks.harness import CANDIDATES, EXAMPLES, table
from benchmarks.speed.figures import BenchmarkError, Figures, Plan
from benchmarks.speed.watched import REQUEST, RUNNER, WORKER, Tally, kopt, peer, private_home, unseen, watched_daemon

_BUILT = "load_inline-build.json"


async def build(plan: Plan, figures: Figures) -> None:
    """Uses no GPU, so it can be done ahead, with the same --keep."""
    load = os.getloadavg()[0]
    built = await peer("peer_load_inline", "build", plan.keep / "load_inline")
    (plan.keep / _BUILT).write_text(json.dumps(built))
    figures.add(f"load_inline builds transpose.tiled.cu ({os.cpu_count()} cores, load {load:.1f})", built["build"], "s")


async def compare(plan: Plan, figures: Figures) -> None:
    ours, timed = await _kopt(plan, figures)
    figures.add("kopt compare, warm, median over the candidates", ours, "s", most=1.0)
    if not timed:
        print("With no GPU nothing was timed, and load_inline cannot run.")
        return
    if not (plan.keep / _BUILT).exists():
        await build(plan, figures)
    steps = json.loads((plan.keep / _BUILT).read_text())
    steps |= await peer("peer_load_inline", "check", plan.keep / "load_inline")
    figures.add("load_inline and its check, with torch already imported", sum(steps.values()), "s")
    figures.profile("its steps", steps)
    figures.add("kopt's speed over that", sum(steps.values()) / ours, "x", least=50)


async def _kopt(plan: Plan, figures: Figures) -> tuple[float, bool]:
    rows = [row for row in table(CANDIDATES) if row["verdict"] == "faster"]
    medians, firsts, whole, spent = [], [], 0.0, Tally()
    async with private_home() as work, watched_daemon() as tally:
        for row in rows:
            original, candidate, seconds = work / row["original"], work / f"{row['candidate']}.txt", []
            original.write_text((EXAMPLES / row["original"]).read_text())
            for number in range(1 + plan.repeats):
                tally.clear()
                candidate.write_text(unseen((CANDIDATES / row["candidate"]).read_text(), number))
                flags = ("--shapes", row["shapes"], "--device", plan.device, "--no-sanitizer")
                finished = await kopt("compare", original, candidate, *flags)
                if finished.data["verdict"] not in ("faster", "correct"):
                    raise BenchmarkError(f"{row['candidate']} was not found faster: {finished.data['reason']}")
                seconds.append(finished.seconds)
                if number:
                    spent.seconds += tally.seconds
                    spent.calls += tally.calls
            firsts.append(seconds[0])
            medians.append(statistics.median(seconds[1:]))
            whole += sum(seconds[1:])
            steps = f"compiler {tally.total(WORKER):.2f}, runner {tally.total(RUNNER):.2f}"
            figures.add(f"{row['candidate']} ({steps}; the original's first: {seconds[0]:.2f})", medians[-1], "s")
    count = len(rows) * plan.repeats
    rest = {
        "the command's own process, before and after its request": (whole - spent.total(REQUEST)) / count,
        "the daemon's own work": (spent.total(REQUEST) - spent.total(RUNNER) - spent.total(WORKER)) / count,
    }
    figures.profile("the mean command", spent.profile(RUNNER, WORKER, over=count) | rest)
    figures.add("the first candidate for an original, which is studied once, median", statistics.median(firsts), "s")
    return statistics.median(medians), finished.data["speedup"] is not None
