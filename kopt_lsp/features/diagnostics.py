"""One diagnostic on each kernel's name, and one on each line that has a finding."""

from collections.abc import Iterator
from pathlib import PurePath

from lsprotocol import types

from kopt_daemon.core.finding import Finding
from kopt_daemon.core.source import Span
from kopt_daemon.report.words import format_verdict
from kopt_lsp.positions import LineIndex
from kopt_lsp.server import KoptServer
from kopt_lsp.state import Document
from kopt_lsp.summary import explanation, headline
from kopt_lsp.view import KernelView, views

Severity = types.DiagnosticSeverity
SEVERITIES = {"error": Severity.Error, "warning": Severity.Warning, "info": Severity.Information, "hint": Severity.Hint}


def register(server: KoptServer) -> None:
    def publish(document: Document) -> None:
        if server.documents.get(document.snapshot.uri) is not document or not document.is_open:
            return
        # A fault in a shared helper is reported by every kernel that calls it.
        found = {
            (item.range.start.line, item.code, item.message): item
            for view in views(document)
            for item in diagnostics(view)
        }
        snapshot = document.snapshot
        for line, message in snapshot.embedded.obstacles:
            place = snapshot.index.line_range(line - 1)
            found[line, None, message] = types.Diagnostic(
                place, message, Severity.Information, "not-read", source="kopt"
            )
        for offset, message in snapshot.faults:
            place = snapshot.index.range(Span(start=offset, end=offset + 1))
            found[place.start.line, None, message] = types.Diagnostic(
                place, message, Severity.Error, "syntax", source="kopt"
            )
        if found or document.published:
            document.published = True
            params = types.PublishDiagnosticsParams(snapshot.uri, list(found.values()), snapshot.version)
            server.text_document_publish_diagnostics(params)

    server.painters.append(publish)


def diagnostics(view: KernelView) -> list[types.Diagnostic]:
    index, findings = view.site.snapshot.index, view.findings()
    name = index.range(view.site.name_span)
    found = [for_finding(index, finding) for finding in findings]
    if view.review and view.review.verdict in ("slower", "wrong"):
        message = f"Against the last measured version: {format_verdict(view.review)}"
        found.append(types.Diagnostic(name, message, Severity.Warning, "edit-review", source="kopt"))
    found += _unverified_lines(view)
    if not (view.report or view.timed or view.stale or view.problem):
        return found
    # A compile error, or the question about a launch, already stands on its own line.
    is_said = view.question is not None or any(finding.severity == "error" for finding in findings)
    message = "\n".join([headline(view), *([] if is_said else explanation(view))])
    severity = Severity.Information if view.timed or (view.problem and not is_said) else Severity.Hint
    return [types.Diagnostic(name, message, severity, "latency" if view.timed else "not-timed", source="kopt"), *found]


def _unverified_lines(view: KernelView) -> Iterator[types.Diagnostic]:
    """The lines of the user's own edit that no test reached."""
    learned, review = view.state.review, view.review
    for missed in review.coverage.missed if learned and review and review.coverage else ():
        is_here = PurePath(missed.file).name == PurePath(view.site.source.path).name
        number = view.site.kernel.line if missed.of_original else missed.line  # A dropped line has no place.
        if learned and is_here and (line := number if missed.of_original else view.site.follow(learned.site, number)):
            place, message = (
                view.site.snapshot.index.line_range(line - 1),
                f"This change is not verified: {missed.why}.",
            )
            yield types.Diagnostic(place, message, Severity.Warning, "unverified", source="kopt")


def for_finding(index: LineIndex, finding: Finding) -> types.Diagnostic:
    # An error, or a remark on the launch, is no guess at how the kernel will run.
    is_guess = finding.basis == "predicted" and (finding.evidence or finding.fix) and finding.code != "no-launch"
    return types.Diagnostic(
        index.line_range(finding.line - 1),
        f"{finding.message} (predicted)" if is_guess else finding.message,
        SEVERITIES[finding.severity],
        finding.code,
        source="kopt",
        data={"basis": finding.basis},
    )
