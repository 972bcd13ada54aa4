"""Results in the words that the terminal and the editors share: changes, verdicts, events and a kernel's history."""

from collections.abc import Sequence
from dataclasses import dataclass

from kopt_daemon.core.events import Event, Measured, Offered, Progress, Stepped, Tried
from kopt_daemon.core.outcome import Coverage, Outcome, Timing
from kopt_daemon.core.program import ProgramReport
from kopt_daemon.core.run import Measurement
from kopt_daemon.core.shape import Shape, format_shape
from kopt_daemon.core.wording import counted, format_latency, three_digits

BARS = "▁▂▃▄▅▆▇█"


def format_spread(timing: Timing) -> str:
    """The wider side of the median's interval, such as `±0.4%`."""
    low, high = timing.interval_us
    return f"±{max(timing.median_us - low, high - timing.median_us) / (timing.median_us or 1):.1%}"


def format_change(speedup: float) -> str:
    """`3.52× faster` or `18% slower`, from the old time over the new."""
    ratio, word = (speedup, "faster") if speedup >= 1 else (1 / speedup, "slower")
    if ratio < 1.005:
        return "unchanged"
    return f"{three_digits(ratio)}× {word}" if ratio >= 1.5 else f"{ratio - 1:.0%} {word}"


def format_verdict(outcome: Outcome) -> str:
    """The gate's answer in a few words."""
    if outcome.rejected:
        return outcome.reason
    if outcome.speedup is None:
        return "verified, not timed"
    return "no measurable change" if outcome.verdict == "same" else format_change(outcome.speedup)


def format_trial(trial: Tried) -> str:
    return format_change(trial.speedup) if trial.speedup else trial.verdict


def describe_event(event: Event) -> str:
    match event:
        case Progress():
            return event.message
        case Measured(measurement=measured):
            timing = measured.timing
            return f"{measured.kernel}: {format_latency(timing.median_us)} at {format_shape(timing.shape)}"
        case Tried():
            return f"v{event.version} {event.author}: {event.method}: {format_trial(event)}"
        case Offered(offer=offer):
            return f"Best so far: v{offer.version}, {offer.method}: {format_speedup(offer.outcome)}"
        case Stepped():
            best = f" (best so far: {format_change(event.best)})" if event.best else ""
            return f"Conversation {event.conversation}: {f'{event.tool}: ' if event.tool else ''}{event.result}{best}"
        case _:
            return event.diagnosis.label


def describe_program_times(report: ProgramReport, is_tabled: bool = False) -> list[str]:
    """`is_tabled` says that the time outside kernels is shown elsewhere."""
    if (before := report.before) is None:
        return []
    after, basis = report.after or before, f" ({report.basis})" if report.after else ""
    times = {"GPU time": (before.gpu_us, after.gpu_us), "Wall time": (before.wall_us, after.wall_us)}
    lines = [
        f"{name}: {' → '.join(map(format_latency, pair[: 1 + bool(basis)]))}{basis}" for name, pair in times.items()
    ]
    parts = [f"{format_latency(each.total_us)} in {each.kind}" for each in report.outside if not is_tabled]
    rest = max(before.wall_us - before.gpu_us - sum(each.total_us for each in report.outside), 0)
    host = f"Start-up and other host code, which kopt does not change: {format_latency(rest)}"
    return [*lines, *([f"Outside kernels: {', '.join(parts)}"] if parts else []), host]


def format_speedup(outcome: Outcome) -> str:
    """The verdict with its interval."""
    if outcome.interval is None:
        return format_verdict(outcome)
    low, high = outcome.interval
    return f"{format_verdict(outcome)} ({low:.2f}× to {high:.2f}×)"


def why_title(outcome: Outcome) -> str:
    """Only what was timed may be called faster."""
    return "Why it is faster" if outcome.verdict == "faster" else "What it changes"


def describe_shapes(shapes: Sequence[Shape]) -> str:
    """Takes the smallest first."""
    if len(shapes) == 1:
        return f"Verified at {format_shape(shapes[0]) if shapes[0] else 'its fixed size'}"
    return f"Verified at {counted(len(shapes), 'shape')}, from {format_shape(shapes[0])} to {format_shape(shapes[-1])}"


def timing_notes(outcome: Outcome) -> list[str]:
    """What may have disturbed the comparison."""
    timings = (timing for row in outcome.shapes for timing in (row.original, row.candidate))
    return list(dict.fromkeys(note for timing in timings for note in timing.notes))


def describe_coverage(coverage: Coverage) -> list[str]:
    """What ran, beyond the lines, which the check `coverage` counts."""
    listed = (("Instances", coverage.instances), ("Build variants", coverage.variants))
    return [f"{title}: {', '.join(f'`{name}`' for name in names)}" for title, names in listed if names]


@dataclass(frozen=True)
class Point:
    version: int
    """From 1, in the order in which versions were first measured; the same in every series."""
    measurement: Measurement
    change: str
    """Against the point before."""

    @property
    def latency(self) -> float:
        return self.measurement.timing.median_us

    @property
    def date(self) -> str:
        return f"{self.measurement.measured_at.astimezone():%Y-%m-%d %H:%M}"

    @property
    def commit(self) -> str:
        return "".join(filter(str.isalnum, self.measurement.commit or ""))[:7]


@dataclass(frozen=True)
class Series:
    title: str
    points: tuple[Point, ...]

    @property
    def sparkline(self) -> str:
        # Bars start from zero, so that noise does not look like a trend.
        slowest = max(point.latency for point in self.points) or 1.0
        return "".join(BARS[round(point.latency / slowest * (len(BARS) - 1))] for point in self.points)


def series_of(measurements: Sequence[Measurement]) -> list[Series]:
    """Takes measurements oldest first. The series that was measured last comes first."""
    versions: dict[str, int] = {}
    groups: dict[object, list[Measurement]] = {}
    for measurement in measurements:
        versions.setdefault(measurement.fingerprint, len(versions) + 1)
        key = (frozenset(measurement.timing.shape.items()), measurement.device.name)
        group = groups[key] = groups.pop(key, [])
        if group and group[-1].fingerprint == measurement.fingerprint:
            group.pop()
        group.append(measurement)
    return [_series(group, versions) for group in reversed(groups.values())]


def _series(group: list[Measurement], versions: dict[str, int]) -> Series:
    points = [
        Point(versions[measurement.fingerprint], measurement, _change(previous, measurement))
        for previous, measurement in zip([None, *group], group, strict=False)
    ]
    return Series(f"{format_shape(group[0].timing.shape)} on {group[0].device.name}", tuple(points))


def _change(previous: Measurement | None, current: Measurement) -> str:
    if previous is None:
        return ""
    before, after = previous.timing, current.timing
    if before.part_of != after.part_of:
        return "now part of an operator" if after.part_of else "was part of an operator"
    overlap = before.interval_us[0] <= after.interval_us[1] and after.interval_us[0] <= before.interval_us[1]
    return "within noise" if overlap else format_change(before.median_us / after.median_us)
