"""Whether the plans that kopt makes unaided give the launches that programs really make.

Run `kopt capture` in each program's folder first. Each captured kernel is then planned with the captures hidden. A plan
is true if, at some shape, it gives a captured launch's geometry and integers, in buffers that fit its allocations.

Usage: python -m benchmarks.plan_truth [--sample N]
"""

import argparse
import asyncio
import itertools
import math
import os
import random
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import open_device
from kopt_daemon.core.build import Build
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import Launch, Pointer, Value
from kopt_daemon.core.plan import Slot
from kopt_daemon.core.shape import Shape, format_shape
from kopt_daemon.core.source import Kernel, Project
from kopt_daemon.source.folder_search import kernels_in_folder
from kopt_daemon.source.text.files import read_source
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.capture.demangle import demangle
from kopt_daemon.workload.capture.store import Capture, CapturedLaunch, stored_captures
from kopt_daemon.workload.prepare import prepare

_MOST_SHAPES = 3000


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _shapes(build: Build, real: CapturedLaunch, command: Sequence[str]) -> Iterator[Shape]:
    """A dimension that the kernel is passed has that value. The others try each number that the run shows."""
    plan, geometry = build.plan, real.geometry
    passed = zip(plan.arguments, real.arguments, strict=True)
    known = {slot.value: _integer(each.data) for slot, each in passed if isinstance(slot, Slot) and slot.element}
    numbers = [*known.values(), *(int(word) for word in command if word.isdecimal()), *geometry.grid, *geometry.block]
    numbers += [*map(math.prod, zip(geometry.grid, geometry.block, strict=True)), *range(1, 33)]
    own = plan.shapes[0].shape if plan.shapes else plan.seen
    choices = (
        [known[name]] if name in known else dict.fromkeys(each for each in (own.get(name, 0), *numbers) if each > 0)
        for name in plan.dimensions
    )
    for values in itertools.islice(itertools.product(*choices), _MOST_SHAPES):
        yield dict(zip(plan.dimensions, values, strict=True))


def _difference(planned: Launch, real: CapturedLaunch) -> tuple[int, str]:
    """The first one, and how far the two agreed until then."""
    if planned.geometry != real.geometry:
        return 0, f"its geometry is {planned.geometry}, not {real.geometry}"
    sizes = {each.name: each.size - each.lead * each.element.size for each in planned.buffers}
    reaches = {each.address: each.reach for each in real.buffers}
    for place, (ours, theirs) in enumerate(zip(planned.arguments, real.arguments, strict=True)):
        number, size = _integer(theirs.data), len(theirs.data)
        if isinstance(ours, Value) and not ours.element.is_float and (int(ours.value) - number) % 256**size:
            return 1 + place, f"argument {place} is {ours.value}, not {number}"
        if isinstance(ours, Pointer) and sizes.get(ours.buffer or "", 0) > reaches.get(number, math.inf):
            return (
                1 + place,
                f"`{ours.buffer}` has {sizes[ours.buffer or '']} bytes, and the program's {reaches[number]}",
            )
    return 1 + len(real.arguments), ""


def check(capture: Capture, kernel: Kernel, card: DeviceFacts) -> tuple[str, str, str]:
    """The plan's origin, the verdict, and the shape or the nearest miss."""
    builds = prepare(read_source(Path(kernel.file)), kernel, Project(root=capture.folder), card.arch, card).builds
    if not builds:
        return "", "no plan", ""
    origin, nearest = "dry run" if builds[0].plan.origin == "capture" else builds[0].plan.origin, (-1, "no shape")
    for build, captured in itertools.product(builds, capture.kernels):
        for real in captured.recorded if demangle(captured.symbol) == demangle(build.binary.entry) else ():
            for shape in _shapes(build, real, capture.command):
                with suppress(InputError):
                    agreed, difference = _difference(bind(build, shape), real)
                    if not difference:
                        return origin, "true", format_shape(shape)
                    nearest = max(nearest, (agreed, f"At {format_shape(shape)}, {difference}"))
    return origin, "differs", nearest[1]


def measure(captures: Sequence[Capture], card: DeviceFacts, count: int, seed: int) -> None:
    found = [
        (capture, kernel)
        for capture in sorted(captures, key=lambda each: each.folder)
        for kernel in kernels_in_folder(Path(capture.folder), Project())
        if any(each.launch and demangle(each.symbol).name == kernel.qualified_name for each in capture.kernels)
    ]
    verdicts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as home:
        os.environ["KOPT_HOME"] = home
        for capture, kernel in random.Random(seed).sample(found, len(found)):
            row = check(capture, kernel, card)
            print(Path(capture.folder).name, kernel.name, *row, sep="\t", flush=True)
            verdicts[row[1]] += 1
            if verdicts["true"] + verdicts["differs"] == count:
                break
    print("#", ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))


async def _card() -> DeviceFacts:
    async with open_device("auto") as executor:
        return executor.facts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, default=20, metavar="N", help="plans to check, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    measure([each.capture for each in stored_captures()], asyncio.run(_card()), options.sample, options.seed)
