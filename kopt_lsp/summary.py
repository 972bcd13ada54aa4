"""A kernel in one line, for its lens and for its diagnostic."""

from kopt_daemon.core.finding import Diagnosis
from kopt_daemon.core.outcome import Timing
from kopt_daemon.core.shape import format_shape
from kopt_daemon.core.wording import format_latency
from kopt_daemon.report.words import format_verdict
from kopt_lsp.advice import describe
from kopt_lsp.state import Timed
from kopt_lsp.view import KernelView

ORIGINS = {"annotation": "annotated launch", "capture": "captured launch", "inferred": "inferred launch"}


def headline(view: KernelView) -> str:
    """Such as `965 µs · L2-bound · 13% of limit · rows=8192,cols=8192 · inferred launch`."""
    return " · ".join(filter(None, [figures(view), launch_origin(view)]))


def figures(view: KernelView) -> str:
    return " · ".join(_measured_parts(view, view.timed) if view.timed else _unmeasured_parts(view))


def launch_origin(view: KernelView) -> str | None:
    return ORIGINS.get(view.report.launch.origin) if view.report and view.report.launch else None


def explanation(view: KernelView) -> list[str]:
    """The sentences that follow the headline where there is room."""
    sentences = [view.diagnosis.summary] if view.diagnosis else []
    if view.timed:
        sentences += lead_timing(view.timed, view.diagnosis).notes
    elif view.stale:
        sentences.append("The kernel was edited after it was timed. Save to time it again.")
    return [*sentences, describe(view.problem)] if view.problem else sentences


def lead_timing(timed: Timed, diagnosis: Diagnosis | None) -> Timing:
    """The timing at the shape that was profiled, so that latency and bottleneck belong together."""
    return next((timing for timing in timed.timings if diagnosis and timing.shape == diagnosis.shape), timed.timings[0])


def _measured_parts(view: KernelView, timed: Timed) -> list[str]:
    diagnosis = view.diagnosis
    timing = lead_timing(timed, diagnosis)
    parts = [format_latency(timing.median_us)]
    if timing.part_of:
        parts[0] += " for this kernel alone"
    if view.review:
        short = {"wrong": "output changed", "unverified": "change not verified"}
        parts[0] += f" ({short.get(view.review.verdict) or format_verdict(view.review)})"
    if diagnosis:
        parts.append(diagnosis.label)
    if diagnosis and diagnosis.headroom:
        parts.append(f"{diagnosis.headroom.fraction:.0%} of limit")
    parts.append(format_shape(timing.shape) if timing.shape else "fixed size")
    return [*parts, timed.device.name.removeprefix("NVIDIA ")] if timed.recalled else parts


def _unmeasured_parts(view: KernelView) -> list[str]:
    parts = [f"stale: was {format_latency(view.stale.timings[0].median_us)}" if view.stale else "not timed"]
    report = view.report
    if report is None:
        return parts
    if report.compiles is False:
        return [*parts, "does not compile"]
    if report.registers is not None:
        parts.append(f"{report.registers} registers")
    return parts if report.launch else [*parts, "no usable launch"]
