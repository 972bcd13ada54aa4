"""Finds index overflow at shapes too large to run in every trial."""

import re
from collections.abc import Iterator

from kopt_daemon.analysis.footprint import misbehaviour, trace_footprint
from kopt_daemon.model.build import Build
from kopt_daemon.model.errors import InputError
from kopt_daemon.model.launch import Launch
from kopt_daemon.model.shape import format_shape
from kopt_daemon.trial.binding import geometry_of
from kopt_daemon.trial.shapes import ShapeSpace

_ELEMENTS = 3 * 2**30
"""Past the reach of an `int`, and not so far that it wraps back into range."""
_WIDE_INTEGER = re.compile(r"\b(?:size_t|ptrdiff_t|long|u?int64_t|\d+[uU]?[lL]+)\b")


def narrows_integers(original: Build, candidate: Build) -> bool:
    """A cue that running the huge launches is worth their time and memory."""
    before, after = (len(_WIDE_INTEGER.findall(build.program.text)) for build in (original, candidate))
    return after < before


def huge_launches(space: ShapeSpace) -> Iterator[Launch]:
    """One dimension is vast at a time, so that loops over the others stay short enough to trace."""
    base = space.nearest(space.round()) or {}
    for name in base:
        for size in (3 << exponent for exponent in range(10, 31)):
            launch = space.bound(base | {name: size})
            if launch and max(buffer.count for buffer in launch.buffers) >= _ELEMENTS:
                yield launch
                break


def overflow(original: Build, candidate: Build, launches: list[Launch]) -> str | None:
    """Only a certain fault counts, and only where the original's whole trace stays inside its buffers."""
    for launch in launches:
        try:
            edited = launch.model_copy(update={"geometry": geometry_of(candidate, launch.shape)})
        except InputError:
            continue
        if (fault := misbehaviour(candidate.binary, edited)) and _stays_inside(original, launch):
            where = f"At {format_shape(launch.shape)} (traced, not run)"
            return f"{where}: {fault}, where the original stays in bounds. An index overflows 32 bits."
    return None


def _stays_inside(build: Build, launch: Launch) -> bool:
    footprint = trace_footprint(build.binary, launch)
    sizes = {buffer.name: buffer.size for buffer in launch.buffers}
    inside = all(use.low >= 0 and use.high <= sizes[name] for name, use in footprint.buffers.items())
    return footprint.complete and not footprint.fault and inside
