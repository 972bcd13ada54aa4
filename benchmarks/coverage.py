"""How many of a code base's kernels kopt finds, compiles and plans with no user input. It needs no GPU.

Usage: python benchmarks/coverage.py FOLDER... [--every N] [--verbose]
"""

import argparse
import re
import time
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.source import Kernel, Project, Source
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.preprocessing.unit import load_unit
from kopt_daemon.source.text.files import read_source
from kopt_daemon.workload.prepare import prepare

# A count that owes nothing to kopt's own parser: `__global__`, a parameter list, and a body.
_DEFINITION = re.compile(r"\b__global__\b[^;{}]*\)\s*\{")


def kernels_under(
    root: Path, project: Project, tally: Counter[str], suffixes: Collection[str] = (".cu", ".cuh")
) -> Iterator[tuple[Source, Kernel]]:
    for path in sorted(each for each in root.rglob("*") if each.suffix in suffixes and each.is_file()):
        source = read_source(path)
        kernels = find_kernels(source, project)
        written = len(_DEFINITION.findall(load_unit(source, project).main.code))
        tally.update(defined=max(written, len(kernels)), found=len(kernels))
        yield from ((source, kernel) for kernel in kernels)


def kind_of(prepared: CompiledKernel) -> str:
    """The reason without its names and numbers, so that like reasons add up."""
    if prepared.failure:
        return "does not compile"
    cause = re.sub(r"`[^`]*`(, `[^`]*`)*", "_", prepared.reason or "").split(". ")[0]
    return re.sub(r" \(.*\)| at /\S+|\d+", "", cause)


def measure(root: Path, defines: list[str], arch: str, every: int, verbose: bool) -> None:
    tally: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    started = time.process_time()
    project = Project(root=str(root), flags=tuple(f"-D{each}" for each in defines))
    for source, kernel in list(kernels_under(root, project, tally))[::every]:
        prepared = prepare(source, kernel, kernel.project, arch)
        tally.update(tried=1, compiled=prepared.resources is not None, planned=bool(prepared.builds))
        if not prepared.builds:
            reasons[kind_of(prepared)] += 1
        if verbose:
            outcome = prepared.reason or f"planned over ({', '.join(prepared.builds[0].plan.dimensions)})"
            print(f"{Path(source.path).relative_to(root)}:{kernel.line} {kernel.name}: {outcome}", flush=True)
    print(f"{root.name} ({time.process_time() - started:.0f} s of CPU)")
    for part, whole in (("found", "defined"), ("compiled", "tried"), ("planned", "tried")):
        print(f"  {part:9}{tally[part]:4} of {tally[whole]:<4} {tally[part] / max(tally[whole], 1):.0%}")
    for reason, count in reasons.most_common():
        print(f"  {count:4}  {reason}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("-D", action="append", default=[], dest="defines", metavar="NAME", help="define a macro")
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="prepare only every Nth kernel")
    parser.add_argument("--verbose", action="store_true", help="print each kernel's outcome")
    options = parser.parse_args()
    if missing := [str(folder) for folder in options.folders if not folder.is_dir()]:
        parser.error(f"not a folder: {', '.join(missing)}")
    for folder in options.folders:
        measure(folder.resolve(), options.defines, options.arch, options.every, options.verbose)


if __name__ == "__main__":
    main()
