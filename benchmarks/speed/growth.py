"""Time and memory at ten times the file, the kernels and the buffers. Neither may grow more than tenfold.

The time is the daemon's alone, since the command's start would hide growth.
"""

import re
from collections.abc import Awaitable, Callable
from pathlib import Path

import psutil

from benchmarks.harness import CANDIDATES, EXAMPLES
from benchmarks.speed.figures import BenchmarkError, Figures, Plan
from benchmarks.speed.watched import REQUEST, RUNNER, WORKER, Tally, kopt, private_home, unseen, watched_daemon

_FACTOR = 10
_HELPERS, _KERNELS, _ELEMENTS = 100, 10, 1 << 26


async def sources(_plan: Plan, figures: Figures) -> None:
    transpose, tiled = (EXAMPLES / "transpose.cu").read_text(), (CANDIDATES / "transpose.tiled.cu").read_text()
    filler = Path(__file__).with_name("filler.cu").read_text()

    def padded(text: str, scale: int) -> str:
        return "".join(filler.replace("NUMBER", str(number)) for number in range(_HELPERS * scale)) + text

    async def long_file(work: Path, scale: int) -> None:
        (work / "long.cu").write_text(padded(transpose, scale))
        (work / "edited.txt").write_text(padded(tiled, scale))
        await kopt("check", work / "long.cu", "--device", "cpu")

    async def long_candidate(work: Path, scale: int) -> None:
        await long_file(work, scale)
        await kopt("compare", work / "long.cu", work / "edited.txt", "--device", "cpu", "--shapes", "64^2")

    async def many_kernels(work: Path, scale: int) -> None:
        text = "".join(re.sub("transpose", f"k{scale}_{number}", transpose) for number in range(_KERNELS * scale))
        (work / "many.cu").write_text(text)
        kernels = (await kopt("check", work / "many.cu", "--device", "cpu")).data["kernels"]
        if sum(kernel["launch"] is not None for kernel in kernels) != _KERNELS * scale:
            raise BenchmarkError("Some kernels got no launch.")

    lines = filler.count("\n") * _HELPERS
    await _grow(f"checking a file of {lines:,} lines", long_file, figures)
    await _grow(f"judging a candidate in a file of {lines:,} lines, on the CPU device", long_candidate, figures)
    await _grow(f"checking a file of {_KERNELS} kernels", many_kernels, figures)


async def buffers(plan: Plan, figures: Figures) -> None:
    async with private_home() as work, watched_daemon() as tally:
        original, candidate, costs = work / "vector_add.cu", work / "edited.txt", []
        original.write_text((EXAMPLES / original.name).read_text())
        for number, scale in enumerate((1, 1, _FACTOR)):
            tally.clear()
            candidate.write_text(unseen((CANDIDATES / "vector_add.packed.cu").read_text(), number))
            flags = ("--shapes", f"n={_ELEMENTS * scale}", "--device", plan.device, "--no-sanitizer")
            device = (await kopt("compare", original, candidate, *flags)).data["device"]
            costs.append({"time": tally.total(REQUEST), "memory": _peak_megabytes()} | _gpu_memory(device["uuid"]))
        _report(f"judging a candidate with buffers of {_ELEMENTS * 2 >> 20} MiB", costs[1], costs[2], tally, figures)


async def _grow(job: str, run: Callable[[Path, int], Awaitable[None]], figures: Figures) -> None:
    async with private_home() as work, watched_daemon() as tally:
        costs = []
        for scale in (2, 1, _FACTOR):  # The first starts the workers.
            tally.clear()
            await run(work, scale)
            costs.append({"time": tally.total(REQUEST), "memory": _peak_megabytes()})
        _report(job, costs[1], costs[2], tally, figures)


def _report(job: str, usual: dict[str, float], grown: dict[str, float], tally: Tally, figures: Figures) -> None:
    for name, before in usual.items():
        change = f"{before:.2f} to {grown[name]:.2f} s" if name == "time" else f"{before:.0f} to {grown[name]:.0f} MB"
        figures.add(f"{job}, times {_FACTOR}: {name}, {change}", grown[name] / before, "x", most=_FACTOR)
    figures.profile("the larger job", tally.profile(RUNNER, WORKER, REQUEST))


def _peak_megabytes() -> float:
    """Of the daemon and its children, since the last call."""
    kibibytes = 0
    for process in (psutil.Process(), *psutil.Process().children()):
        if peak := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            kibibytes += int(peak[1])
    Path("/proc/self/clear_refs").write_text("5")
    return kibibytes * 1024 / 1e6


def _gpu_memory(uuid: str) -> dict[str, float]:
    """What the runner still holds: it keeps the timed case resident."""
    if not uuid.startswith("GPU"):
        return {}
    import pynvml

    pynvml.nvmlInit()
    return {"GPU memory": pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).used / 1e6}
