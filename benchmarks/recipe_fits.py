"""How many of a code base's kernels a recipe fits, with no model. It needs no GPU.

python -m benchmarks.recipe_fits FOLDER... [--kernel PATTERN] [--verify DEVICE] [--keep DIR]
"""

import argparse
import asyncio
import re
from collections import Counter
from pathlib import Path

from benchmarks.coverage import kernels_under
from benchmarks.harness import open_device
from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.errors import KoptError
from kopt_daemon.core.hardware import WARP
from kopt_daemon.core.outcome import GateOptions, Outcome
from kopt_daemon.core.source import Kernel, Project, Source
from kopt_daemon.devices.executor import Executor
from kopt_daemon.search.recipes.fitting import RecipeBook, RecipeEdit, may_fit, recognized
from kopt_daemon.search.recipes.loop_forms import with_plain_loops
from kopt_daemon.search.recipes.reading import KernelReading
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.space import normal_form_of
from kopt_daemon.source.edits.launch_names import AXES
from kopt_daemon.workload.shapes import typical_launch

_SUFFIXES = (".cu", ".cuh", ".h", ".hpp")


def is_promising(source: Source, kernel: Kernel) -> bool:
    """Whether it may fit under some plan, which takes far longer to make than a fit. Every constant is taken for a
    block of one warp, any buffer for a histogram's bins, and any 2D sum of products for a matrix product."""
    form, bins = normal_form_of(source, kernel, kernel.project), {each.name: ("2", 2) for each in kernel.parameters}
    draft = with_plain_loops(KernelDraft(form.kernel, None, "", bins, {}, form.helpers, (WARP, 1, 1)))
    reading = KernelReading(draft, AXES, lambda size: WARP if re.fullmatch(r"\w+", size) else None)
    has_product = any(len(each.factors) > 1 for each in reading.summations)
    return bool(recognized(reading)) or (has_product and "blockIdx.y" in form.kernel)


async def verdict(executor: Executor, original: CompiledKernel, edits: list[RecipeEdit]) -> str:
    """Of the variant that a first look finds fastest."""
    shapes, speeds = await executor.choose_shapes(original), {}
    built = [await executor.prepare_candidate(original, each.source.text, each.source.others) for each in edits]
    for at, each in enumerate(built):
        if isinstance(each, Outcome):
            return f"{each.verdict}: {each.reason}"
        if executor.facts.is_gpu:
            speeds[at] = (await executor.judge(original, each, GateOptions(shapes=shapes, screening=True))).speedup or 0
    best = built[max(speeds, key=speeds.__getitem__, default=0)]
    assert isinstance(best, CompiledKernel)
    outcome = await executor.judge(original, best, GateOptions(shapes=shapes, sanitizer=False))
    return f"{outcome.verdict}: {outcome.reason}"


async def survey(folder: Path, executor: Executor, options: argparse.Namespace, tally: Counter[str]) -> None:
    for source, kernel in kernels_under(folder, Project(root=str(folder)), Counter(), _SUFFIXES):
        tally.update({"kernels": 1, "with a loop or an atomic sum": may_fit(source, kernel)})
        if (
            not may_fit(source, kernel)
            or not re.search(options.kernel, kernel.name)
            or not is_promising(source, kernel)
        ):
            continue
        try:
            original = await executor.prepare(source, kernel, kernel.project)
            if not original.builds:
                continue
            launch, sizes = typical_launch(original.builds[0], executor.facts), original.builds[0].plan.dimensions
            book = RecipeBook(original, launch.shape if launch else dict.fromkeys(sizes, 512))
            edits = book.fitting_edits()
            tally.update(fitted=bool(edits))
            if edits and options.keep:
                (options.keep / f"{kernel.name}.cu").write_text(edits[0].source.text)
            if edits:
                result = await verdict(executor, original, edits) if options.verify else ""
                print(f"{folder.name} {kernel.name}: {edits[0].recipe.name} {result}", flush=True)
        except KoptError as error:
            print(f"{folder.name} {kernel.name}: {error}", flush=True)


async def main(options: argparse.Namespace) -> None:
    tally = Counter[str]()
    async with open_device(options.verify or "cpu") as executor:
        for folder in options.folders:
            await survey(folder.resolve(), executor, options, tally)
    print(", ".join(f"{count} {name}" for name, count in tally.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--verify", metavar="DEVICE", help="judge each fit there, such as on cpu or 0")
    parser.add_argument("--kernel", default="", metavar="PATTERN", help="fit only the kernels whose names match")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write each edited file into this folder")
    asyncio.run(main(parser.parse_args()))
