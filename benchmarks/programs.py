"""Optimizes whole programs drawn at random, and prints a TSV row for each, then the geometric mean and the median.

python -m benchmarks.programs FOLDER... [--count N] [--build CMD] [--max-seconds S] [-- FLAG...]

Each folder holds a Makefile with a `run` target, whose first command is the program. It is copied, and left as it is.
The flags after `--` go to `kopt optimize`, with the program's name for `{}`. A program that builds and runs counts,
with 1.00x if kopt fails on it. Each has a daemon and a store of its own.
"""

import argparse
import asyncio
import json
import os
import random
import re
import shlex
import statistics
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import KOPT, open_device
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.known_keys import KEY_NAMES
from kopt_daemon.devices.device_lock import lock_gpu
from kopt_daemon.program.running import Finished, run_command
from kopt_daemon.program.scratch import ScratchCopy

_HOT_SHARE = 0.1
_BUILD_SECONDS, _REPLAY_SECONDS = 600, 60
_OVERRUN = 2
"""kopt is stopped after so many times its budget."""
_RUN_TARGET = re.compile(r"(?m)^run\s*:")
_VERDICT = re.compile(r"(?i)\b(pass|fail|success|mismatch|incorrect|wrong)")


@dataclass
class Program:
    name: str
    folder: Path
    command: tuple[str, ...]

    def beside(self, suffix: str) -> Path:
        return self.folder.with_name(f"{self.name}.{suffix}")


class Row(NamedTuple):
    program: str
    hot: int
    replay: int
    free_launch: int
    gain: float
    patched: str
    seconds: int
    note: str


def _verdicts(done: Finished) -> Counter[str]:
    """The words by which a program reports on its own results."""
    return Counter(word.lower() for word in _VERDICT.findall(done.output))


def _skip(name: str, why: str) -> None:
    print(f"{name} is left out: {why}", file=sys.stderr, flush=True)


async def _built(source: Path, work: Path, options: argparse.Namespace, cores: asyncio.Semaphore) -> Program | None:
    """In a copy among links to the folder's neighbours, whose headers and data it may use."""
    copy, build = ScratchCopy(source, work / source.name), options.build
    async with cores:
        await asyncio.to_thread(copy.fill, source)
        done = await run_command(build, copy.top, _BUILD_SECONDS, {})
        listed = await run_command([*build, "--dry-run", "--silent", "run"], copy.top, _BUILD_SECONDS, {})
    lines = [line.strip() for line in listed.output.splitlines() if "./" in line and "nvcc" not in line]
    if command := options.commands.get(source.name):
        lines = [command]
    if why := done.failure or (not lines and "its `run` target starts no program"):
        _skip(source.name, why)
        return None
    needs_shell = re.search(r"[<>|;&$*]|^\w+=", lines[0])
    return Program(source.name, copy.top, ("sh", "-c", lines[0]) if needs_shell else tuple(shlex.split(lines[0])))


async def _runs(program: Program, seconds: float) -> bool:
    try:
        why = (await run_command(program.command, program.folder, seconds, {})).failure
    except InputError as error:
        why = str(error)
    if why:
        _skip(program.name, why)
    return not why


async def _kopt(program: Program, seconds: float, *arguments: str) -> dict[str, Any]:
    """Its progress goes to a file beside the result, since `run_command` joins both streams."""
    result, log = program.beside("json"), program.beside("log")
    line = f"exec {shlex.join((KOPT, *arguments))} >{shlex.quote(str(result))} 2>>{shlex.quote(str(log))}"
    keys = {name: os.environ[name] for name in KEY_NAMES if name in os.environ}
    home = {"KOPT_HOME": str(program.beside("home"))}
    done = await run_command(("sh", "-c", line), program.folder, seconds, keys | home)
    try:
        return dict(json.loads(result.read_text()))
    except ValueError:
        return {"error": f"kopt did not end within {seconds:.0f} s" if done.timed_out else "kopt gave no result"}


async def _replayed(program: Program, kernel: dict[str, Any]) -> tuple[bool, bool]:
    """Whether the kernel runs as it was captured, and whether its launch may then change."""
    if not kernel["file"]:
        return False, False
    place = (kernel["file"], "--line", str(kernel["line"]))
    found = (await _kopt(program, _REPLAY_SECONDS, "bench", "--json", *place)).get("kernels") or [{}]
    is_timed = bool(found[0].get("results"))
    return is_timed, is_timed and not found[0]["launch"]["fixed_geometry"]


async def _patched(program: Program, run_id: str, options: argparse.Namespace) -> str:
    """A check of its own, after kopt's: the program must end well, and report on its results as before."""

    async def run(suffix: str) -> Finished:
        """Keeps what it prints. That may be its own timer, so it has the card to itself."""
        async with lock_gpu(options.gpu):
            done = await run_command(program.command, program.folder, 2 * options.run_seconds, {})
        program.beside(suffix).write_text(done.output)
        return done

    before = await run("before")
    if not (await _kopt(program, _REPLAY_SECONDS, "apply", "--json", run_id)).get("applied"):
        return "not applied"
    if (await run_command([*options.build, "--always-make"], program.folder, _BUILD_SECONDS, {})).failure:
        return "not built"
    after = await run("after")
    return "failed" if after.failure or _verdicts(after) != _verdicts(before) else "passed"


async def _measure(program: Program, options: argparse.Namespace) -> Row:
    loop = asyncio.get_running_loop()
    flags = ["--build", shlex.join(options.build), "--max-seconds", str(options.max_seconds)]
    flags += (each.replace("{}", program.name) for each in options.flags)
    begun = loop.time()
    result = await _kopt(program, _OVERRUN * options.max_seconds, "optimize", "--json", *flags, "--", *program.command)
    seconds = round(loop.time() - begun)
    program.beside("result").write_text(json.dumps(result, indent=1))
    # A failed search leaves no table, so the kernels are then ranked by a capture.
    ranked = result
    if "kernels" not in ranked:
        ranked = await _kopt(program, options.max_seconds, "capture", "--json", "--", *program.command)
    hot = [await _replayed(program, each) for each in ranked.get("kernels", ()) if each["share"] >= _HOT_SHARE]
    patched = await _patched(program, result["run_id"], options) if result.get("patch") else "no patch"
    gain = (result.get("speedup") or 1.0) if patched == "passed" else 1.0
    note = " ".join((result.get("error") or result.get("reason") or "").split())[:200]
    replay, free = (sum(each[at] for each in hot) for at in (0, 1))
    return Row(program.name, len(hot), replay, free, gain, patched, seconds, note)


def _summarize(rows: list[Row]) -> None:
    gains, hot = [row.gain for row in rows], sum(row.hot for row in rows)
    patches = [row.patched for row in rows if row.patched != "no patch"]
    print(f"# {len(rows)} programs: geometric mean {statistics.geometric_mean(gains):.2f}x", end="")
    print(f", median {statistics.median(gains):.2f}x. {patches.count('passed')} of {len(patches)} patches passed.")
    replay, free = sum(row.replay for row in rows), sum(row.free_launch for row in rows)
    print(f"# Of {hot} kernels with a tenth of the GPU time, {replay} replay and {free} may change their launch.")


async def _benchmark(sources: list[Path], work: Path, options: argparse.Namespace) -> list[Row]:
    """All programs are built before any is run, unless too few of them run."""
    rows: list[Row] = []
    cores, card = asyncio.Semaphore(os.cpu_count() or 1), asyncio.Semaphore(options.jobs)
    async with open_device("0") as executor:
        options.gpu = executor.facts.uuid
    print("\t".join(Row._fields), flush=True)

    async def measure(program: Program) -> None:
        async with card:
            if await _runs(program, options.run_seconds):
                try:
                    rows.append(row := await _measure(program, options))
                finally:
                    await _kopt(program, _REPLAY_SECONDS, "daemon", "stop")
                print("\t".join(map(str, {**row._asdict(), "gain": f"{row.gain:.2f}x"}.values())), flush=True)

    while sources and (lacking := options.count - len(rows)):
        batch, sources = sources[:lacking], sources[lacking:]
        built = await asyncio.gather(*(_built(each, work, options, cores) for each in batch))
        await asyncio.gather(*map(measure, filter(None, built)))
    return rows


def _read_commands(path: str) -> dict[str, str]:
    return dict(line.split("\t", 1) for line in Path(path).read_text().splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=30, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--build", type=shlex.split, default=["make"], metavar="CMD", help="such as `make ARCH=sm_90`")
    parser.add_argument("--max-seconds", type=int, default=600, metavar="S", help="kopt's budget for each program")
    parser.add_argument("--run-seconds", type=float, default=60, metavar="S", help="leave out a program that is slower")
    parser.add_argument("--jobs", type=int, default=1, help="programs at once, which take turns on the card")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work here, and leave results, logs and outputs")
    parser.add_argument(
        "--commands", type=_read_commands, default={}, metavar="TSV", help="names, with commands to run instead"
    )
    split = [*sys.argv, "--"].index("--")
    options = parser.parse_args(sys.argv[1:split], argparse.Namespace(flags=sys.argv[split + 1 :]))
    makefiles = sorted({each.resolve() / "Makefile" for each in options.folders})
    sources = [each.parent for each in makefiles if each.is_file() and _RUN_TARGET.search(each.read_text("latin-1"))]
    if not sources:
        parser.error("none of the folders holds a Makefile with a `run` target")
    random.Random(options.seed).shuffle(sources)
    with tempfile.TemporaryDirectory(prefix="kopt-programs-") as work:
        rows = asyncio.run(_benchmark(sources, (options.keep or Path(work)).resolve(), options))
    if not rows:
        sys.exit("None of the programs builds and runs.")
    _summarize(rows)


if __name__ == "__main__":
    main()
