"""A launch plan: how to run a kernel, as functions of its named dimensions.

Every `str` that stands for a number is an expression in the language of `model.expression`.
"""

from typing import Literal

from kopt_daemon.model.base import Frozen
from kopt_daemon.model.element import Element
from kopt_daemon.model.shape import Shape, WeightedShape


class Range(Frozen):
    """Values from `low` up to, but not including, `high`."""

    low: str
    high: str


class Buffer(Frozen):
    name: str
    element: Element
    lanes: int = 1
    """Elements in one item: 4 for a `float4*`."""
    extent: str
    """The number of items."""
    alignment: int
    """The bytes of alignment that callers guarantee."""
    values: Range | None = None
    """Set where only some contents are valid, as for indices."""
    symbol: str | None = None
    """The `__constant__` or `__device__` variable that receives this buffer, as one of `Program.names`."""


class Scalar(Frozen):
    """A float or bool argument that callers choose freely, so verification varies it."""

    name: str
    element: Element
    default: float


class Tolerance(Frozen):
    rtol: float = 0.0
    atol: float = 0.0


class Tunable(Frozen):
    name: str
    values: tuple[str, ...]


class LaunchPlan(Frozen):
    origin: Literal["annotation", "capture", "inferred"]
    dimensions: tuple[str, ...]
    buffers: tuple[Buffer, ...]
    scalars: tuple[Scalar, ...] = ()
    shapes: tuple[WeightedShape, ...] = ()
    """The shapes to time; empty leaves the choice to kopt."""
    seen: Shape = {}
    """The values that the user's own program gives to dimensions, where the source shows them."""
    assumptions: tuple[str, ...] = ()
    tolerance: Tolerance | None = None
    tunables: tuple[Tunable, ...] = ()
    keep: tuple[str, ...] = ()
    reference: str | None = None
    """`/absolute/file.py:function`, a PyTorch function that is the truth."""
    fixed_geometry: str | None = None
    """Why no proposal may change the grid or the block, if none may."""
