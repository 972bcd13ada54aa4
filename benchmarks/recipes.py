"""Runs each recipe through the whole gate against a naive original, and gives its time beside the library's.

python -m benchmarks.recipes [CASE...] [--library] [--gate fastest|first|all|none] [--no-sanitizer] [--keep DIR]
"""

import argparse
import asyncio
import time
import tomllib
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, one_of, open_device, prepare, shapes_of
from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.outcome import GateOptions, Outcome
from kopt_daemon.core.shape import format_shape
from kopt_daemon.devices.executor import Executor
from kopt_daemon.search.recipes.fitting import RecipeBook, RecipeEdit

KERNELS = Path(__file__).with_name("recipe_kernels")
CASES: dict[str, dict[str, Any]] = tomllib.loads((KERNELS / "cases.toml").read_text())


def file_of(name: str) -> Path:
    file: str = CASES[name]["file"]
    return (ROOT if "/" in file else KERNELS) / file


def edits_of(name: str, original: CompiledKernel) -> list[RecipeEdit]:
    """The variants of the case's recipe, with the parameters that kopt finds unless the case gives them."""
    book = RecipeBook(original, dict.fromkeys(original.builds[0].plan.dimensions, 512))
    return book.edits(CASES[name]["recipe"], CASES[name].get("parameters", {}))


@dataclass(frozen=True)
class BuiltCase:
    name: str
    original: CompiledKernel
    variants: list[tuple[RecipeEdit, CompiledKernel | Outcome]]


async def build(name: str, executor: Executor) -> BuiltCase:
    original = await prepare(executor, file_of(name))
    edits = await asyncio.to_thread(edits_of, name, original)
    built = await asyncio.gather(*(executor.prepare_candidate(original, each.source.text) for each in edits))
    return BuiltCase(name, original, list(zip(edits, built, strict=True)))


async def measure(case: BuiltCase, executor: Executor, options: argparse.Namespace) -> bool:
    """Whether no variant was refused."""
    name, original, text = case.name, case.original, CASES[case.name]["shapes"]
    shapes = shapes_of(original, text) if text else await executor.choose_shapes(original)

    async def trial(edit: RecipeEdit, built: CompiledKernel | Outcome, screening: bool) -> Outcome:
        started, gate = time.monotonic(), GateOptions(shapes=shapes, screening=screening, sanitizer=options.sanitizer)
        outcome = built if isinstance(built, Outcome) else await executor.judge(original, built, gate)
        if not screening and (broken := await executor.breaks_build(original, edit.source)):
            outcome = Outcome(verdict="invalid", reason=broken)
        timed = outcome.shapes[0].candidate.median_us if outcome.shapes else None
        result = f"{timed:9.1f} µs{outcome.speedup:9.2f}x" if timed else f" {outcome.reason}"
        stage, seconds = "screened" if screening else "whole gate", time.monotonic() - started
        print(f"{name:10} {stage:10} {outcome.verdict:8}{result}{seconds:6.1f} s  {edit.method}", flush=True)
        return outcome

    variants, outcomes = case.variants[: 1 if options.gate == "first" else None], []
    if options.gate in ("fastest", "none"):
        outcomes = [await trial(*each, screening=True) for each in variants]
        variants = [max(zip(variants, outcomes, strict=True), key=lambda each: each[1].speedup or 0)[0]]
    edit, built = variants[0]
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
        (options.keep / f"{name}.cu").write_text(edit.source.text)
    if options.gate != "none":
        outcomes += [await trial(*each, screening=False) for each in variants]
    elif isinstance(built, CompiledKernel) and executor.facts.is_gpu:
        timing, *_ = await executor.bench(built, [shapes[0].shape])
        print(f"{name:10} {'timed':19}{timing.median_us:9.1f} µs at {format_shape(timing.shape)}", flush=True)
    if options.library and (call := CASES[name].get("library")):
        from benchmarks.library_calls import library_us_as_kopt_times

        print(f"{name:10} {'library':19}{library_us_as_kopt_times(call, text):9.1f} µs", flush=True)
    return not any(each.rejected for each in outcomes)


async def main(options: argparse.Namespace) -> None:
    async with open_device(options.device) as executor:
        print(executor.facts.name, flush=True)
        building = asyncio.gather(*(build(name, executor) for name in options.cases or CASES))
        if options.library:  # It takes seconds, which the builds can use.
            await asyncio.to_thread(import_module, "benchmarks.library_calls")
        cases = await building
        failed = [case.name for case in cases if not await measure(case, executor, options)]
    if failed:
        raise SystemExit(f"The gate refused: {', '.join(failed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=one_of(CASES), help="such as hgemm (default: all)")
    parser.add_argument("--device", default="0")
    parser.add_argument("--library", action="store_true", help="also time the PyTorch call, by kopt's method")
    variants = ("fastest", "first", "all", "none")
    parser.add_argument(
        "--gate",
        choices=variants,
        default="fastest",
        help="which variants face the whole gate; none only screens and times them",
    )
    parser.add_argument("--no-sanitizer", action="store_false", dest="sanitizer")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write each edited file here")
    asyncio.run(main(parser.parse_args()))
