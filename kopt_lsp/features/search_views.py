"""The search and its result as Markdown, for the hover: any client has the views that the panel shows in full."""

from collections.abc import Iterator
from pathlib import PurePath

from kopt_daemon.core.outcome import Outcome
from kopt_daemon.report.words import describe_coverage, describe_shapes, format_speedup, why_title
from kopt_daemon.service.protocol import KernelReport
from kopt_lsp.advice import describe
from kopt_lsp.markup import literal, prose
from kopt_lsp.state import Search, Standing
from kopt_lsp.status import status_of
from kopt_lsp.view import KernelView

SHOWN_STEPS = 3
SHOWN_LINES = 4


def search_blocks(view: KernelView, keeps_keys: bool) -> list[str]:
    status, result = status_of(view), view.result
    blocks = [f"**{literal(status.text)}**"] if status.text else []
    if result and result.standing is not Standing.HELD:
        title = "Applied" if result.standing is Standing.APPLIED else "Result"
        blocks.append(f"**{title}:** {literal(format_speedup(result.offer.outcome))} · {prose(result.offer.method)}")
        if result.reports:
            blocks += _section(why_title(result.offer.outcome), _why(*result.reports))
        blocks += _section("Why it can be trusted", _trust(result.offer.outcome))
    search = view.state.search
    if search and (search.ending is None or search.code == view.site.own_code):
        blocks += _section("Search", _search(search, keeps_keys))
    return blocks


def _section(title: str, items: Iterator[str]) -> list[str]:
    listed = "\n".join(f"- {item}" for item in items)
    return [f"**{title}**", listed] if listed else []


def _why(before: KernelReport, after: KernelReport) -> Iterator[str]:
    from kopt_daemon.report.comparison import compare_versions  # Slow to import, and most sessions have no result.

    comparison = compare_versions(before, after)
    if comparison.bottlenecks:
        yield literal(" → ".join(comparison.bottlenecks))
    basis = "" if comparison.is_measured else " (predicted)"
    yield from (f"Gone: {prose(each.message)}{basis}" for each in comparison.cured)
    yield from (f"New: {prose(each.message)}{basis}" for each in comparison.new)
    yield from (f"{each.label}: {each.before} → {each.after}" for each in comparison.leading if each.is_noticeable)


def _trust(outcome: Outcome) -> Iterator[str]:
    for check in outcome.checks:
        status = "" if check.status == "passed" else f" ({check.status})"
        yield literal(check.name) + status + (f": {prose(check.detail)}" if check.detail else "")
    if outcome.verified_shapes:
        yield literal(describe_shapes(outcome.verified_shapes))
    yield from map(prose, describe_coverage(outcome.coverage) if outcome.coverage else ())


def _search(search: Search, keeps_keys: bool) -> Iterator[str]:
    yield from (prose(describe(problem, keeps_keys)) for problem in search.problems)
    yield from map(prose, search.steps[-SHOWN_STEPS:] if search.ending is None else filter(None, [search.summary]))
    yield from map(prose, search.notes)
    if search.usage.tokens:
        yield search.usage.summary
    for trial in search.unverified[-1:]:
        for line in trial.lines[:SHOWN_LINES]:
            place = f"{PurePath(line.file).name}:{line.number}"
            yield f"v{trial.version} is unverified at {literal(place)}, {literal(line.code)} · {prose(line.why)}"
