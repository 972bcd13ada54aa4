"""Every generator of verification cases, in the order in which their cases run.

To add a case, write `async def name(context: CaseContext) -> Cases` in the module of its subject, yield cases made
from `context.case`, `context.awkward` or `context.even`, and list it here. The gate leaves out a case at which the
original itself faults, so a generator need only keep away from inputs on which the original's results mean nothing.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from kopt_daemon.targets.cuda.cases import (
    beyond_capture,
    captured_contents,
    count_overflow,
    division,
    exact_values,
    host_paths,
    in_place,
    inputs,
    nonfinite,
    ranges,
    shapes,
    stand_ins,
    steering,
)
from kopt_daemon.targets.cuda.cases.context import CaseContext, Cases
from kopt_daemon.targets.cuda.runner.messages import Case


class When(Enum):
    """When a generator runs, which decides what `CaseContext` holds by then."""

    PER_ORIGINAL = auto()
    """Chosen once, and reused for every candidate."""
    PER_CANDIDATE = auto()
    WITHIN_LAUNCH_LIMITS = auto()
    """Per candidate, once its grid and block are known to fit every shape that the original's do."""
    AT_TIMED_SHAPE = auto()
    """Per candidate, for each timed shape, which is `context.timed`."""


class CaseGenerator(NamedTuple):
    when: When
    generate: Callable[[CaseContext], Cases]
    unusual: bool = False
    """Its cases rest on how the original treats unusual inputs, so `ReferenceAudit` leaves them out when it checks a
    new kernel against its Python reference."""
    lenient: bool = False
    """Its cases invite contention and drift, so only a gross difference or a fault counts. Per candidate only."""

    async def cases(self, context: CaseContext) -> list[Case]:
        return [case.changed(unusual=self.unusual) async for case in self.generate(context)]


# Cheap cases that catch the most come first. Before them all run `context.awkward` and `context.even`.
GENERATORS = (
    CaseGenerator(When.PER_ORIGINAL, shapes.small_sizes),
    CaseGenerator(When.PER_ORIGINAL, inputs.buffer_contents),
    CaseGenerator(When.PER_ORIGINAL, captured_contents.fresh_integers, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, inputs.scalars_and_flags),
    CaseGenerator(When.PER_ORIGINAL, in_place.in_place, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, nonfinite.nonfinite_floats, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, inputs.unread_elements, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, shapes.empty_sizes, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, ranges.overflowing_floats, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, ranges.full_range_integers, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, ranges.wide_keys, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, ranges.opposed_signs, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, ranges.scaled_floats, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, exact_values.special_items, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, exact_values.type_limits, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, exact_values.rounding_ties, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, division.large_divisors, unusual=True),
    CaseGenerator(When.PER_ORIGINAL, shapes.block_sizes),
    CaseGenerator(When.PER_ORIGINAL, shapes.alignments),
    CaseGenerator(When.PER_ORIGINAL, shapes.long_sizes),
    CaseGenerator(When.PER_ORIGINAL, beyond_capture.larger_sizes),
    CaseGenerator(When.PER_ORIGINAL, shapes.negative_strides),
    CaseGenerator(When.PER_CANDIDATE, steering.thresholds),
    CaseGenerator(When.PER_CANDIDATE, division.multiples),
    CaseGenerator(When.PER_CANDIDATE, stand_ins.other_launches),
    CaseGenerator(When.WITHIN_LAUNCH_LIMITS, host_paths.host_paths),
    CaseGenerator(When.WITHIN_LAUNCH_LIMITS, shapes.warp_counts),
    CaseGenerator(When.WITHIN_LAUNCH_LIMITS, shapes.folded_grids, lenient=True),
    CaseGenerator(When.WITHIN_LAUNCH_LIMITS, count_overflow.uneven_parts, lenient=True),
    CaseGenerator(When.WITHIN_LAUNCH_LIMITS, shapes.past_int16),
    CaseGenerator(When.WITHIN_LAUNCH_LIMITS, division.past_float, lenient=True),
    CaseGenerator(When.AT_TIMED_SHAPE, count_overflow.repeated_value, lenient=True),
)


def generators(when: When) -> list[CaseGenerator]:
    return [each for each in GENERATORS if each.when is when]
