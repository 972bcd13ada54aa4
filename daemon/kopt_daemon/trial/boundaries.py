"""When a difference may be a rounding that tipped a discrete choice, such as a quantized value or a nearest centre."""

import re

from kopt_daemon.model.build import Build
from kopt_daemon.runner.messages import Case, Contents

_TO_INTEGER = re.compile(r"\b(?:cvt\.r[nzmp]i|add\.rz)\b")
"""`add.rz` is how `roundf` sends ties away from zero."""
_FULL_OF_TIES = (Contents.COARSE, Contents.CONSTANT)


def may_be_tipped(case: Case, original: Build, candidate: Build) -> bool:
    """Some inputs lie on boundaries by design, to test which way a tie goes. There the rule for ties must be kept."""
    if original.plan.tolerance:
        return False
    roundings = _roundings(original)
    return case.contents not in _FULL_OF_TIES or bool(roundings and roundings == _roundings(candidate))


def computes_from_integers(case: Case, original: Build) -> bool:
    """Whether floats arise only inside the kernel, as in an image filter, so that there are no inputs to nudge."""
    inputs = (each for each in case.launch.buffers if case.contents_of(each.name) is not Contents.POISON)
    return bool(_roundings(original)) and not any(each.element.is_float for each in inputs)


def _roundings(build: Build) -> set[str]:
    """Not those of the launcher, which shares the PTX."""
    ptx = re.sub(r"(?ms)\.entry kopt_(?:launch|types)\b.*?^\}", "", build.binary.ptx)
    return set(_TO_INTEGER.findall(ptx))
