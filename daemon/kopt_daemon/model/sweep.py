"""A space of constants that the user spelled out, and what became of each combination."""

from kopt_daemon.model.base import Frozen
from kopt_daemon.model.outcome import Verdict


class Combination(Frozen):
    params: dict[str, str]
    verdict: Verdict | None = None
    """None if it never ran; `reason` says why."""
    reason: str = ""
    version: int | None = None
    """The run's version with this code and launch. Combinations that compile alike share one."""
    median_us: tuple[float, ...] = ()
    """At each timed shape."""
    speedup: float | None = None
    screening: bool = True
    """It had a search's first look, and not the whole gate."""


class Sweep(Frozen):
    space: dict[str, tuple[str, ...]] = {}
    """Each constant's values. Those of a request are added to the kernel's `tune` annotations, and override them."""
    where: tuple[str, ...] = ()
    """Expressions that a combination must satisfy."""
    combinations: tuple[Combination, ...] = ()
    """The fastest first."""
