"""Measurements, and the gate's verdict on a candidate."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Literal, TypeAlias

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.choices import Aggregator
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.shape import Shape, WeightedShape

_MOST_NAMED = 8


class MissedLine(Frozen):
    file: str
    line: int
    why: str
    of_original: bool = False
    """It is a line that the candidate removed or changed."""
    by_dispatch: bool = False
    """Host code never led there. It is enough that it does so in one build variant."""


class Coverage(Frozen):
    lines: int = 0
    """New or changed lines, less those that cannot run. Each build variant counts its own."""
    reached: int = 0
    missed: tuple[MissedLine, ...] = ()
    instances: tuple[str, ...] = ()
    """The template instances that ran."""
    variants: tuple[str, ...] = ("default",)
    """The build variants that ran, each but the project's own named by the flags that make it."""


def describe_missed(missed: Iterable[MissedLine]) -> str:
    """One sentence for each cause, with its places."""
    places: dict[str, list[str]] = {}
    for each in missed:
        places.setdefault(each.why, []).append(f"{PurePath(each.file).name}:{each.line}")
    return " ".join(f"{_listed(found)}: {why}." for why, found in places.items())


def _listed(places: list[str]) -> str:
    more = len(places) - _MOST_NAMED
    return ", ".join(places[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


Verdict: TypeAlias = Literal["faster", "same", "slower", "correct", "unverified", "wrong", "invalid"]
REJECTIONS = ("unverified", "wrong", "invalid")


class Timing(Frozen):
    shape: Shape
    median_us: float
    interval_us: tuple[float, float]
    samples: int
    notes: tuple[str, ...] = ()
    """Such as the launch floor, throttling, or another process on the card."""
    part_of: tuple[str, ...] = ()
    """The steps of the operator that has replaced this kernel's launch. The time is still that of the kernel alone."""
    clock: Literal["gpu", "wall"] = "gpu"
    """`wall` is for Python code on the CPU device. The fields below are filled for Python targets only."""
    mean_us: float | None = None
    label: str | None = None
    """The whole case, of which `shape` holds the integers."""
    parameters: dict[str, str] = {}
    """The tile parameters that the code chose."""


class ShapeComparison(Frozen):
    shape: Shape
    original: Timing
    candidate: Timing
    speedup: float
    interval: tuple[float, float]
    compiled: Timing | None = None
    """A Python target's reference under torch.compile."""
    buffer_bytes: int | None = None
    """The size of a CUDA kernel's buffers together."""


class Check(Frozen):
    name: str
    status: Literal["passed", "failed", "not run"]
    detail: str = ""


class GateOptions(Frozen):
    shapes: tuple[WeightedShape, ...] = ()
    """The shapes to time; empty takes the plan's, or else one that fills the GPU."""
    epsilon: float = 0.02
    aggregator: Aggregator = "mean"
    sanitizer: bool = True
    screening: bool = False
    """A search's first look: few cases and few samples. Nothing may be offered on such an outcome."""
    for_offer: bool = False
    """Only a faster candidate is of use, so no other waits for compute-sanitizer."""
    timed: bool = True
    """False for another build variant, which is only verified."""
    audit: bool = False
    """Holds the original itself to its `reference` annotation instead, as a first draft must be."""


class Outcome(Frozen):
    verdict: Verdict
    reason: str
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    shapes: tuple[ShapeComparison, ...] = ()
    checks: tuple[Check, ...] = ()
    coverage: Coverage | None = None
    steps: tuple[str, ...] = ()
    """The kernels and runtime calls that a candidate's host code makes at the first shape, if not just the kernel."""
    verified_shapes: tuple[Shape, ...] = ()
    """Those at which the whole gate compared outputs, the smallest first."""
    device: DeviceFacts | None = None
    flags: tuple[str, ...] = ()
    screening: bool = False
    task_verdict: Literal["passed", "failed"] | None = None
    """What a Python target's own check says of the candidate."""
    speedup_over_compiled: float | None = None
    speedup_over_eager: float | None = None
    """Of a search's winner, whose `speedup` may be over the user's own submission."""

    @property
    def rejected(self) -> bool:
        return self.verdict in REJECTIONS
