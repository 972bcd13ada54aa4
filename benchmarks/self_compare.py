"""How many of a code base's kernels kopt verifies against themselves and times, with no user input.

Each goes through `kopt check` and `kopt compare FILE FILE`. Rows are printed as TSV, and totals go to stderr. Workers
share the card without waiting for each other, so latencies are only right with `--jobs 1`.

Usage: python -m benchmarks.self_compare FOLDER... [-I DIR] [-D NAME] [--sample N] [--names FILE] [--jobs 6]
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from benchmarks.harness import KOPT
from kopt_daemon.core.shape import format_shape
from kopt_daemon.core.source import Kernel, Project
from kopt_daemon.source.folder_search import kernels_in_folder
from kopt_daemon.source.preprocessing.view_heading import is_python


class Row(NamedTuple):
    file: str
    kernel: str
    compiles: str = ""
    origin: str = ""
    verdict: str = "timeout"
    shape: str = ""
    bytes: str = ""
    latency_us: str = ""
    seconds: str = ""
    reason: str = ""

    @property
    def cause(self) -> str:
        """The reason without its names and numbers, so that like reasons add up."""
        if self.latency_us:
            return "verified and timed"
        text = "does not compile" if self.compiles == "False" else re.sub(r"`[^`]*`(, `[^`]*`)*", "_", self.reason)
        return f"{self.verdict}: " + re.sub(r" \(.*\)| at \S*[/=]\S*|\d+", "", text.split(". ")[0])[:120]


def kopt(home: Path, seconds: float, *arguments: str) -> Any:
    environment = os.environ | {"KOPT_HOME": str(home), "KOPT_LOCK_DIR": str(home)}
    done = subprocess.run([KOPT, *arguments], env=environment, capture_output=True, text=True, timeout=seconds)
    return json.loads(done.stdout) if done.stdout.startswith("{") else {"error": done.stderr[-300:]}


def stop(home: Path) -> None:
    with suppress(subprocess.TimeoutExpired):
        kopt(home, 20, "daemon", "stop")


def measure(homes: "SimpleQueue[Path]", flags: list[str], limit: float, kernel: Kernel) -> Row:
    home, started, row = homes.get(), time.monotonic(), Row(kernel.file, kernel.name)
    chosen = ["--json", "--kernel", kernel.qualified_name, "--line", str(kernel.line), *flags]
    try:
        checked = kopt(home, limit, "check", kernel.file, *chosen)
        report = checked.get("kernels", [{}])[0]
        row = row._replace(compiles=str(report.get("compiles")), origin=(report.get("launch") or {}).get("origin", ""))
        if row.origin:
            # The sanitizer excuses what the original does too, so it could not change this verdict.
            left, both = limit - (time.monotonic() - started), (kernel.file, kernel.file)
            outcome = kopt(home, left, "compare", *both, "--no-sanitizer", *chosen)
            row = row._replace(
                verdict=outcome.get("verdict", "error"), reason=outcome.get("error") or outcome["reason"]
            )
            for timed in outcome.get("shapes", [])[:1]:
                size, latency = str(timed["buffer_bytes"]), f"{timed['original']['median_us']:.1f}"
                row = row._replace(shape=format_shape(timed["shape"]), bytes=size, latency_us=latency)
        else:
            row = row._replace(verdict="no plan", reason=checked.get("error") or report["reason"] or "")
    except subprocess.TimeoutExpired:
        row = row._replace(reason="while comparing" if row.origin else "while planning")
        stop(home)
    finally:
        homes.put(home)
    row = row._replace(seconds=f"{time.monotonic() - started:.0f}", reason=" ".join(row.reason.split()))
    print("\t".join(row), flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("-I", action="append", default=[], dest="includes", metavar="DIR", type=Path)
    parser.add_argument("-D", action="append", default=[], dest="defines", metavar="NAME")
    parser.add_argument("--names", type=Path, metavar="FILE", help="only the kernels that it names")
    parser.add_argument("--sample", type=int, metavar="N", help="only so many, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="kernels at once, each with a daemon of its own")
    parser.add_argument("--seconds", type=float, default=120, help="for each kernel")
    options = parser.parse_args()
    if missing := [str(folder) for folder in options.folders if not folder.is_dir()]:
        parser.error(f"not a folder: {', '.join(missing)}")
    flags = [*(f"-I{each.resolve()}" for each in options.includes), *(f"-D{each}" for each in options.defines)]
    project = Project(flags=tuple(flags))
    found = (kernel for root in options.folders for kernel in kernels_in_folder(root.resolve(), project))
    kernels = list({(each.file, each.line, each.name): each for each in found if not is_python(each.file)}.values())
    if options.names:
        names = options.names.read_text().split()
        kernels = [each for each in kernels if each.name in names]
    if options.sample:
        kernels = random.Random(options.seed).sample(kernels, min(options.sample, len(kernels)))
    print("\t".join(Row._fields), flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ThreadPoolExecutor(options.jobs) as pool:
        homes = [Path(tempfile.mkdtemp(dir=folder)) for _ in range(options.jobs)]
        free: SimpleQueue[Path] = SimpleQueue()
        (cache := Path(folder, "cache")).mkdir()
        for home in homes:
            (home / "cache").symlink_to(cache)
            free.put(home)
        try:
            rows = list(pool.map(partial(measure, free, flags, options.seconds), kernels))
        finally:
            list(map(stop, homes))
    print(f"{sum(row.compiles == 'True' for row in rows):4} of {len(rows)} compile", file=sys.stderr)
    for cause, count in Counter(row.cause for row in rows).most_common():
        print(f"{count:4}  {count / len(rows):4.0%}  {cause}", file=sys.stderr)


if __name__ == "__main__":
    main()
