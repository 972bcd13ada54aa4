"""A shape gives a value to each named dimension of a kernel."""

from typing import TypeAlias

from kopt_daemon.model.base import Frozen

Shape: TypeAlias = dict[str, int]


class WeightedShape(Frozen):
    shape: Shape
    weight: float = 1.0


def format_shape(shape: Shape) -> str:
    return ",".join(f"{name}={value}" for name, value in shape.items()) or "its fixed size"
