"""Why a result is faster: its counters and findings beside the original's, with what changed most first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kopt_daemon.core.finding import Diagnosis, Finding
from kopt_daemon.core.wording import three_digits
from kopt_daemon.diagnosis.totals import TOTALS
from kopt_daemon.service.protocol import KernelReport

NOTICEABLE = 0.05
_LEADING = 4
_ABSENT = "–"
_NO_FAULTS = ("no-launch", "at-limit")
_RESOURCES = (
    ("registers", "Registers a thread", "count"),
    ("shared_bytes", "Static shared memory", "bytes"),
    ("spill_bytes", "Spills", "bytes"),
)


@dataclass(frozen=True)
class FigureChange:
    label: str
    before: str
    after: str
    size: float
    """From 0 to 1: a share's difference, and any other figure's difference over the larger of the two."""

    @property
    def is_noticeable(self) -> bool:
        return self.size >= NOTICEABLE


@dataclass(frozen=True)
class BeforeAndAfter:
    is_measured: bool
    """Otherwise it rests on the compiler's figures and on predictions."""
    bottlenecks: tuple[str, str] | None
    figures: Sequence[FigureChange]
    """Counters with the most changed first, and then the compiler's figures."""
    cured: Sequence[Finding]
    new: Sequence[Finding]
    remaining: Sequence[Finding]

    @property
    def changed(self) -> list[FigureChange]:
        return [each for each in self.figures if each.is_noticeable]

    @property
    def leading(self) -> list[FigureChange]:
        """The few that changed most. A profile has about twenty."""
        return self.changed[:_LEADING] if len(self.figures) > _LEADING else list(self.figures)

    @property
    def others(self) -> list[FigureChange]:
        return [each for each in self.figures if each not in self.leading]


def compare_versions(before: KernelReport, after: KernelReport) -> BeforeAndAfter:
    """Both are profiled or neither counts as such, since a prediction and a measurement cannot be told apart."""
    old, new = (before.diagnosis, after.diagnosis) if _has_counters(before) and _has_counters(after) else (None, None)
    counters = sorted(_counters(old, new), key=lambda each: -each.size) if old and new else []
    resources = [
        _change(label, unit, getattr(before, name), getattr(after, name))
        for name, label, unit in _RESOURCES
        if getattr(before, name) or getattr(after, name)
    ]
    found = [
        [each for each in (version.findings) if each.code not in _NO_FAULTS]
        for version in (old or before, new or after)
    ]
    cured, (remaining, fresh) = _split(found[0], found[1])[1], _split(found[1], found[0])
    return BeforeAndAfter(
        is_measured=old is not None,
        bottlenecks=(old.label, new.label) if old and new else None,
        figures=[*counters, *sorted(resources, key=lambda each: -each.size)],
        cured=cured,
        new=fresh,
        remaining=remaining,
    )


def _has_counters(report: KernelReport) -> bool:
    return report.diagnosis is not None and report.diagnosis.note is None


def _split(findings: Sequence[Finding], others: Sequence[Finding]) -> tuple[list[Finding], list[Finding]]:
    """Those that the other version has too, and the rest. Lines differ between versions, so they pair up by kind."""
    unpaired, shared, own = Counter(each.code for each in others), [], []
    messages = {each.message for each in others}
    for finding in sorted(findings, key=lambda each: (each.message not in messages, -(each.share or 0))):
        unpaired[finding.code] -= 1
        if unpaired[finding.code] >= 0:
            shared.append(finding)
        else:
            own.append(finding)
    return shared, own


def _counters(before: Diagnosis, after: Diagnosis) -> Iterator[FigureChange]:
    if before.headroom and after.headroom:
        yield _change("Share of the limit", "share", before.headroom.fraction, after.headroom.fraction)
    for name, total in TOTALS.items() if before.counters and after.counters else ():
        if name in before.counters or name in after.counters:
            yield _change(total.label, total.unit, before.counters.get(name), after.counters.get(name))


def _change(label: str, unit: str, before: float | None, after: float | None) -> FigureChange:
    if before is None or after is None:
        size = NOTICEABLE
    else:
        size = abs(after - before) / (1 if unit == "share" else max(before, after) or 1)
    return FigureChange(label, _format(unit, before), _format(unit, after), size)


def _format(unit: str, value: float | None) -> str:
    if value is None:
        return _ABSENT
    if unit in ("share", "ratio"):
        return f"{value:.0%}" if unit == "share" else f"{value:.1f}"
    suffix = "B" if unit == "bytes" else ""
    for prefix, size in (("G", 1e9), ("M", 1e6)):
        if value >= size:
            return f"{three_digits(value / size)} {prefix}{suffix}"
    return f"{value:,.0f} {suffix}".rstrip()
