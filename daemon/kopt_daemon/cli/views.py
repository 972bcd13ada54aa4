"""How reports, verdicts and runs look in a terminal."""

import textwrap

from kopt_daemon.cli.command import short_path
from kopt_daemon.cli.screen import Piece, Screen
from kopt_daemon.core.finding import Diagnosis, Finding
from kopt_daemon.core.outcome import REJECTIONS, Outcome
from kopt_daemon.core.program import Fusion, OutsideTime, ProgramReport
from kopt_daemon.core.python import Breakdown, KernelShare, format_parameters
from kopt_daemon.core.run import Run, Sweep
from kopt_daemon.core.shape import format_shape
from kopt_daemon.core.wording import counted, format_latency, three_digits
from kopt_daemon.diagnosis.text import describe_headroom, summarize
from kopt_daemon.report.words import describe_program_times, format_change, format_speedup
from kopt_daemon.service.protocol import FileReport, KernelReport, PythonBench

_MOST_ROWS = 20
_NAME_WIDTH = 70
_WHY_NO_LAUNCH = {"compile-error", "annotation", "no-launch"}
"""The codes of the findings that already give their kernel's `reason`."""
_STYLES = {
    **dict.fromkeys(("faster", "correct", "passed", "ok"), "green"),
    **dict.fromkeys(("slower", "unverified", "warning", "not run", "missing", "interrupted", "waiting"), "yellow"),
    **dict.fromkeys(("wrong", "invalid", "failed", "error"), "red"),
}


def status_word(word: str | None) -> Piece:
    return (word or "", _STYLES.get(word or "", ""))


def draw_analysis(screen: Screen, report: FileReport) -> None:
    """For `check` and `profile`: each kernel with what is known of it, then its findings."""
    file = short_path(report.file)
    for index, kernel in enumerate(report.kernels):
        if index:
            screen.line()
        screen.line((kernel.name, "bold"), f"  {file}:{kernel.line}  ", (" · ".join(_resources(kernel)), "dim"))
        if launch := kernel.launch:
            buffers = ", ".join(f"{name} {extent}" for name, extent in launch.buffers.items())
            screen.line(f"  launch ({launch.origin}): {buffers or 'no buffers'}")
            for choice in launch.notes:
                screen.line((f"    {choice}", "dim"))
        for timing in kernel.results:
            where = f" at {format_shape(timing.shape)}" + (f" on {report.device.name}" if report.device else "")
            screen.line("  ", (format_latency(timing.median_us), "bold"), where)
        if kernel.diagnosis:
            _draw_diagnosis(screen, kernel.diagnosis)
        if kernel.reason and not any(finding.code in _WHY_NO_LAUNCH for finding in kernel.findings):
            screen.line(("  " + kernel.reason, "yellow"))
        for finding in kernel.findings:
            _draw_finding(screen, file, finding)
    for note in dict.fromkeys(kernel.diagnosis.note for kernel in report.kernels if kernel.diagnosis):
        if note:
            screen.line((f"\n{note}", "yellow"))


def draw_timings(screen: Screen, report: FileReport) -> None:
    screen.table(
        ["Kernel", "Shape", ">Median", ">Interval", ">Samples", "Launch", "Parameters", "Notes"],
        (
            [
                kernel.name,
                timing.label or format_shape(timing.shape),
                (format_latency(timing.median_us), "bold"),
                " to ".join(map(format_latency, timing.interval_us)),
                str(timing.samples),
                kernel.launch.origin if kernel.launch else "",
                format_parameters(timing.parameters),
                "; ".join(timing.notes),
            ]
            for kernel in report.kernels
            for timing in kernel.results
        ),
    )
    if report.device:
        screen.line((f"on {report.device.name}", "dim"))
    for kernel in (kernel for kernel in report.kernels if kernel.reason):
        screen.line((f"{kernel.name} was not timed: ", "yellow"), kernel.reason or "")
    for note in report.notes if isinstance(report, PythonBench) else ():
        screen.line((note, "yellow"))


def draw_outcome(screen: Screen, outcome: Outcome) -> None:
    screen.line(status_word(outcome.verdict), f": {outcome.reason or format_speedup(outcome)}")
    if outcome.coverage and outcome.coverage.missed:
        screen.line(("If another size reaches that code, give it with --shapes.", "dim"))
    if outcome.shapes:
        screen.line()
    screen.table(
        ["Shape", ">Original", ">torch.compile", ">Candidate", ">Change", ">Interval", "Original's tiles", "Tiles"],
        (
            [
                row.original.label or format_shape(row.shape),
                format_latency(row.original.median_us),
                format_latency(row.compiled.median_us) if row.compiled else "",
                format_latency(row.candidate.median_us),
                ("none shown" if row.interval[0] < 1 < row.interval[1] else format_change(row.speedup), "bold"),
                " to ".join(f"{bound:.2f}×" for bound in row.interval),
                format_parameters(row.original.parameters),
                format_parameters(row.candidate.parameters),
            ]
            for row in outcome.shapes
        ),
    )
    if outcome.checks:
        screen.line()
    screen.table(["Check", "Result", "Detail"], ([c.name, status_word(c.status), c.detail] for c in outcome.checks))


def draw_run(screen: Screen, run: Run) -> None:
    screen.line((run.kernel, "bold"), f" in {short_path(run.file)}, on {run.device.name}")
    if run.program:
        draw_program(screen, run.program)
    if run.sweep and run.sweep.combinations:
        _draw_sweep(screen, run.sweep)
    screen.line(run.reason or f"It has not finished. If it was interrupted, `kopt resume {run.run_id}` continues it.")
    for note in run.notes:
        screen.line((note, "yellow"))
    if (offer := run.offer) and run.program:
        screen.line(*(f"The patched program: {each.detail}." for each in offer.outcome.checks))
        screen.line()
        screen.diff(run.patch or "")
    elif offer:
        screen.line()
        screen.line((f"v{offer.version}", "bold"), f" by the {offer.author}: {offer.method}")
        if offer.reasoning:
            screen.line((offer.reasoning.strip(), "dim"))
        draw_outcome(screen, offer.outcome)
        screen.line()
        screen.diff(run.patch or "")
    spent = [f"Run {run.run_id}", counted(run.trials, "trial")]
    if run.usage.tokens or run.usage.cost is not None:
        spent.append(run.usage.summary)
    screen.line()
    screen.line((" · ".join(spent), "dim"))


def draw_program(screen: Screen, report: ProgramReport) -> None:
    shown = [each for place, each in enumerate(report.kernels) if place < _MOST_ROWS or each.verdict]
    screen.line()
    screen.table(
        [">Share", ">GPU time", ">Launches", "Kernel", "Place", "Bound", "Verdict", ">Change", "Reason"],
        (
            [
                f"{each.share:.1%}",
                format_latency(each.total_us),
                f"{each.launches:,}",
                each.name[:_NAME_WIDTH],
                f"{short_path(each.file)}:{each.line}" if each.file else "",
                each.bound or "",
                status_word(each.verdict),
                format_change(each.speedup) if each.speedup else "",
                each.reason,
            ]
            for each in shown
        ),
    )
    if rest := len(report.kernels) - len(shown):
        screen.line((f"{rest:,} more take less time; --json lists them.", "dim"))
    screen.line()
    if report.fusions:
        screen.table(["Fusion or removal", "Place", "Verdict", ">Change", "Reason"], map(_fusion_row, report.fusions))
        screen.line()
    if report.outside:
        screen.table(["Outside kernels", ">Time", ">Count", ">Size"], map(_outside_row, report.outside))
        screen.line()
    for line in describe_program_times(report, is_tabled=True):
        screen.line(line)


def _fusion_row(row: Fusion) -> list[Piece]:
    change = format_change(row.speedup) if row.speedup else ""
    return [row.name[:_NAME_WIDTH], f"{short_path(row.file)}:{row.line}", status_word(row.verdict), change, row.reason]


def _outside_row(row: OutsideTime) -> list[str]:
    size = f"{three_digits(row.bytes / 1e6)} MB" if row.bytes else ""
    return [row.kind, format_latency(row.total_us), f"{row.count:,}", size]


def _draw_sweep(screen: Screen, sweep: Sweep) -> None:
    screen.line()
    screen.table(
        [*(f">{name}" for name in sweep.space), "Verdict", ">Latency", ">Change", "Version", "Reason"],
        (
            [
                *row.params.values(),
                status_word(row.verdict or "not run"),
                ", ".join(map(format_latency, row.median_us)),
                format_change(row.speedup) if row.speedup else "",
                "" if row.version is None else f"v{row.version}",
                row.reason if row.verdict in (None, *REJECTIONS) or row.version == 0 else "",
            ]
            for row in sweep.combinations
        ),
    )
    screen.line(("Each was checked on a few cases. Only a result that is offered has passed the whole gate.", "dim"))
    screen.line()


def _resources(kernel: KernelReport) -> list[str]:
    facts = [name for name in kernel.instances if "<" in name]
    if kernel.registers is not None:
        facts.append(counted(kernel.registers, "register"))
    sizes = ((kernel.shared_bytes, "shared"), (kernel.spill_bytes, "spilled"))
    return facts + [f"{size:,} B {what}" for size, what in sizes if size]


def _draw_diagnosis(screen: Screen, diagnosis: Diagnosis) -> None:
    screen.line("  ", (diagnosis.label, "bold"), f": {diagnosis.summary}")
    if room := diagnosis.headroom:
        screen.line(f"  {describe_headroom(room)}")
    if diagnosis.report_path:
        screen.line((f"  Nsight Compute report: {diagnosis.report_path}", "dim"))


def _draw_finding(screen: Screen, file: str, finding: Finding) -> None:
    tag = f" [{finding.code}, {finding.basis}]"
    screen.line(f"  {file}:{finding.line}: ", status_word(finding.severity), f": {finding.message}", (tag, "dim"))
    for detail in filter(None, (finding.evidence, finding.fix and f"Fix: {finding.fix}")):
        screen.line((textwrap.indent(detail, "    "), "dim"))


def draw_breakdown(screen: Screen, breakdown: Breakdown) -> None:
    file, timing = short_path(breakdown.file), breakdown.timing
    where = f" at {timing.label}" if timing.shape else ""
    screen.line((breakdown.name, "bold"), f" in {file}{where}, on {breakdown.device.name}")
    for line in summarize(breakdown):
        screen.line(line)
    screen.line()
    kind = "Kernel" if breakdown.device.is_gpu else "Operator"
    headers = [">Share", ">Time", ">Calls", ">Line", kind, "Operator", "Launch", ">Registers"]
    screen.table(headers, map(_share_row, breakdown.kernels[:_MOST_ROWS]))
    if rest := breakdown.kernels[_MOST_ROWS:]:
        screen.line((f"{len(rest)} more take {sum(each.share for each in rest):.1%}; --json lists them.", "dim"))
    for kernel in breakdown.kernels:
        if kernel.diagnosis:
            screen.line()
            screen.line((kernel.name, "bold"))
            _draw_diagnosis(screen, kernel.diagnosis)
            for finding in kernel.findings:
                _draw_finding(screen, file, finding)
    for note in breakdown.notes:
        screen.line((f"\n{note}", "yellow"))


def _share_row(kernel: KernelShare) -> list[Piece]:
    return [
        (f"{kernel.share:.1%}", "bold"),
        format_latency(kernel.total_us),
        str(kernel.calls),
        str(kernel.line or ""),
        kernel.name[:80],
        "" if kernel.operator == kernel.name else kernel.operator,
        str(kernel.geometry or ""),
        str(kernel.registers or ""),
    ]
