"""Compares what two builds of a program print and write, for a user who gives no check of their own.

Words and integers must match exactly, and other numbers closely, since a rewrite may round otherwise. A number that
differs between two runs of the original may move by some multiple of that. A measured time is left out.
"""

import hashlib
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

from kopt_daemon.core.known_keys import without_keys
from kopt_daemon.program.running import MOST_OUTPUT_BYTES

Outputs = dict[str, str | bytes]
"""What a run printed, under an empty name, and each file that it wrote. A binary or large one is a digest."""

_NUMBER = re.compile(r"([-+]?(?:\d{1,400}\.?\d{0,400}|\.\d{1,400})(?:[eE][-+]?\d{1,3})?)")
_SECONDS = r"[mnuµ]?s|[mu]?secs?|(?:milli|micro|nano)?seconds?"
_TIME_UNIT = rf"(?:{_SECONDS}|fps|\w*flops?(?:/s)?|(?:[kmgt]i?)?(?:b|ups?|ops?) ?/ ?s(?:ec)?)"
_UNIT_AFTER = re.compile(rf"(?i)\s*[(\[]?{_TIME_UNIT}\b(?!/)")
_UNIT_BEFORE = re.compile(rf"(?i)[(\[]{_TIME_UNIT}[)\]]\W*$")
_TIME_LABEL = re.compile(
    r"(?i)(?<![a-z])(?:time|elapsed|took|latency|duration|throughput|bandwidth|speed-?up|perf|kernel|[cg]pu)\b|\bin *$"
)
_RATE = re.compile(r"(?i)\s*[(\[]?(?:\w+ ?/ ?s(?:ec)?|\w*flops?|fps)\b")
_ERROR_LABEL = re.compile(r"(?i)err|diff|resid|delta|deviat|rms|mse|norm")
"""Such a figure is itself rounding, so it only has to stay small."""
_CELL_BORDER = re.compile(r"\s*[|,\t]\s*|\s{2,}")
_RELATIVE, _ABSOLUTE, _SPREADS = 1e-3, 1e-5, 30


def read_outputs(printed: str, top: Path, written: Iterable[str]) -> Outputs:
    return {"": printed} | {name: _contents(top / name) for name in written if "__pycache__" not in name}


def _contents(path: Path) -> str | bytes:
    with path.open("rb") as file:
        if len(start := file.read(MOST_OUTPUT_BYTES)) < MOST_OUTPUT_BYTES and b"\0" not in start:
            return without_keys(start.decode(errors="backslashreplace"))
        file.seek(0)
        return hashlib.file_digest(file, "sha256").digest()


def difference(first: Outputs, second: Outputs, patched: Outputs) -> str | None:
    """A clause. `first` and `second` are from the original; a file that only one of them wrote is a cache or a log."""
    for name in sorted(first.keys() & second.keys()):
        one, other, new = first[name], second[name], patched.get(name)
        if new is None:
            return f"it does not write {name}"
        if isinstance(one, str) and isinstance(other, str) and isinstance(new, str):
            if found := _text_difference(one.splitlines(), other.splitlines(), new.splitlines()):
                return f"{f'{name} has' if name else 'it prints'} {found}"
        elif one == other != new:
            return f"{name} has other bytes"
        elif one != other:
            return f"{name} cannot be compared, since it differs between two runs of the original"
    return None


def _text_difference(first: list[str], second: list[str], patched: list[str]) -> str | None:
    if not len(first) == len(second) == len(patched):
        if len(first) == len(second):
            return f"{len(patched)} lines instead of {len(first)}"
        # Lines are paired by their words, and the last of each kind stands for the rest.
        old, again, new = ({_words(line): line for line in lines} for lines in (first, second, patched))
        lost = next((f"no line like `{old[key]:.120}`" for key in old if key in again and key not in new), None)
        if found := lost or next((f"`{new[key]:.120}`" for key in new if key not in old and key not in again), None):
            return found
        first, second, patched = ([each[key] for key in old if key in again] for each in (old, again, new))
    heads: list[str] = []
    for one, other, line in zip(first, second, patched, strict=True):
        if _differ(one, other, line) and _cells_differ(heads, one, other, line):
            return f"`{line:.120}` instead of `{one:.120}`"
        if len(cells := _cells(one)) > 1 and not any(map(_NUMBER.fullmatch, cells)):
            heads = cells if any(map(str.isalpha, one)) else heads
    return None


def _cells(line: str) -> list[str]:
    return _CELL_BORDER.split(line.strip(" \t|"))


def _cells_differ(heads: list[str], *lines: str) -> bool:
    """In a table's row, a column's head labels its number, and a short time may print alike while another varies."""
    rows = list(map(_cells, lines))
    if any(len(row) != len(heads) for row in rows):
        return True
    varies = rows[0] != rows[1]
    cells = (each for head, *each in zip(heads, *rows, strict=True) if not _is_time_column(head, varies))
    return any(_differ(*each) for each in cells)


def _is_time_column(head: str, varies: bool) -> bool:
    return sum(map(bool, (_UNIT_BEFORE.search(head), _TIME_LABEL.search(head), varies))) > 1


def _words(line: str) -> str:
    return "#".join("".join(part.split()) for part in _NUMBER.split(line)[::2])


def _differ(one: str, other: str, new: str) -> bool:
    if one == new or _words(one) != _words(other):
        return False
    if _words(one) != _words(new):
        return True
    texts, numbers = _NUMBER.split(one)[::2], zip(*map(_NUMBER.findall, (one, other, new)), strict=True)
    places = zip(pairwise(texts), numbers, strict=True)
    return not all(_agrees(before, again, after, *around) for around, (before, again, after) in places)


def _agrees(before: str, again: str, after: str, label: str, unit: str) -> bool:
    spread = abs(float(before) - float(again))
    has_unit = _UNIT_AFTER.match(unit) or _UNIT_BEFORE.search(label)
    # A simulation prints times and speeds too, so one sign is not enough.
    is_time = sum(map(bool, (has_unit, _TIME_LABEL.search(label), _RATE.match(unit), spread))) > 1
    return is_time or _is_close(before, after, label) or abs(float(after) - float(before)) <= _SPREADS * spread


def _is_close(before: str, after: str, label: str) -> bool:
    if (before + after).replace("-", "").isdecimal():
        return int(before) == int(after)
    written = [Decimal(each).as_tuple() for each in (before, after)]
    last_digit = min(float(Decimal(1).scaleb(int(each.exponent))) for each in written)
    slack = 1.01 * last_digit if all(len(each.digits) >= 3 for each in written) else 0
    floor = _ABSOLUTE if _ERROR_LABEL.search(label) else 0
    return math.isclose(float(before), float(after), rel_tol=_RELATIVE, abs_tol=max(floor, slack))
