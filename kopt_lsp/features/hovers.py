"""Hover on a kernel's name, on a flagged line and on an annotation. Anywhere else belongs to clangd."""

from collections.abc import Iterator

from lsprotocol import types

from kopt_daemon.core.finding import Finding
from kopt_daemon.core.shape import format_shape
from kopt_daemon.core.wording import format_latency
from kopt_daemon.diagnosis.text import describe_headroom
from kopt_daemon.report.words import Point, Series, format_speedup, format_spread, series_of
from kopt_daemon.service.protocol import KernelReport
from kopt_lsp.features.annotations import describe_annotation
from kopt_lsp.features.search_views import search_blocks
from kopt_lsp.markup import literal, plain_text, prose
from kopt_lsp.server import KoptServer
from kopt_lsp.state import Document
from kopt_lsp.summary import explanation, headline
from kopt_lsp.view import KernelView, views, way_forward

SHOWN_SERIES = 3
SHOWN_VERSIONS = 6
SPARKLINE_LENGTH = 32


def register(server: KoptServer) -> None:
    @server.feature(types.TEXT_DOCUMENT_HOVER)
    def hover(params: types.HoverParams) -> types.Hover | None:
        document = server.documents.get(params.text_document.uri)
        found = hover_at(document, params.position, server.options.reviews_offers) if document else None
        formats = server.capability("text_document.hover.content_format")
        if found and formats and types.MarkupKind.Markdown not in formats:
            assert isinstance(found.contents, types.MarkupContent)
            found.contents = types.MarkupContent(types.MarkupKind.PlainText, plain_text(found.contents.value))
        return found


def hover_at(document: Document, position: types.Position, shows_diagnostics: bool = False) -> types.Hover | None:
    """VS Code puts a timed kernel's diagnostic into the same hover, so there the summary is not said twice."""
    index = document.snapshot.index
    offset = index.offset(position)
    line = index.line_at(offset)
    everyone = list(views(document))
    inside = [view for view in everyone if line in view.site.lines]
    for view in inside:
        name = view.site.name_span
        if name.start <= offset <= name.end:
            return _hover(kernel_blocks(view, is_extension=shows_diagnostics), index.range(name))
    # Outside any kernel, the line may be in a helper or a launch of any of them.
    findings = {(f.code, f.message): f for view in inside or everyone for f in view.findings() if f.line == line + 1}
    blocks = [block for finding in findings.values() for block in finding_blocks(finding)]
    return _hover(blocks + describe_annotation(index.lines[line]), index.line_range(line))


def _hover(blocks: list[str], place: types.Range) -> types.Hover | None:
    return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, "\n\n".join(blocks)), place) if blocks else None


def finding_blocks(finding: Finding) -> list[str]:
    """The client shows the finding's message already, as a diagnostic."""
    if not (finding.evidence or finding.fix):
        return []
    share = f" · {finding.share:.0%} of the time" if finding.share else ""
    fix = way_forward(finding) if finding.code == "no-launch" else finding.fix
    details = (f"**{title}:** {prose(text)}" for title, text in (("Evidence", finding.evidence), ("Fix", fix)) if text)
    return [f"**{literal(finding.code)}** · {finding.basis}{share}", *details]


def kernel_blocks(view: KernelView, *, is_extension: bool) -> list[str]:
    """History comes before the details, since a hover shows about a dozen lines before it scrolls."""
    blocks = []
    if not (is_extension and view.timed):
        blocks += [f"**{literal(view.site.kernel.name)}** · {literal(headline(view))}", *map(prose, explanation(view))]
    blocks += search_blocks(view, keeps_keys=is_extension)
    if view.review:
        blocks.append(f"**This edit:** {literal(format_speedup(view.review))}")
    all_series = series_of(view.state.history)
    for series in all_series[:SHOWN_SERIES]:
        blocks += _series_blocks(series)
    if len(all_series) > SHOWN_SERIES:
        blocks.append(f"History lists {len(all_series) - SHOWN_SERIES} more at other shapes or on other GPUs.")
    if facts := _facts(view):
        blocks.append("\n".join(f"- {fact}" for fact in facts))
    return blocks if all_series or view.timed else [*blocks, "No timings yet."]


def _facts(view: KernelView) -> list[str]:
    facts = []
    if view.timed:
        device = literal(view.timed.device.name)
        for timing in view.timed.timings:
            where = f"{literal(format_shape(timing.shape))} on {device}"
            facts.append(f"{format_latency(timing.median_us)} {format_spread(timing)} at {where}")
    if view.diagnosis and (room := view.diagnosis.headroom):
        facts.append(literal(describe_headroom(room)))
    report = view.report
    if report and (usage := ", ".join(_usage(view, report))):
        facts.append(usage)
    if report and report.launch and report.launch.buffers:
        facts.append(prose(", ".join(f"`{name}: {extent}`" for name, extent in report.launch.buffers.items())))
    return [*facts, *map(prose, report.launch.notes)] if report and report.launch else facts


def _usage(view: KernelView, report: KernelReport) -> Iterator[str]:
    # With no latency to show, the headline gives the registers.
    if view.timed and report.registers:
        yield f"{report.registers} registers"
    if report.shared_bytes:
        yield f"{report.shared_bytes:,} bytes of static shared memory"
    if report.spill_bytes:
        yield f"{report.spill_bytes:,} bytes spilled"
    if view.diagnosis and view.diagnosis.occupancy:
        yield f"{view.diagnosis.occupancy:.0%} occupancy"


def _series_blocks(series: Series) -> list[str]:
    """Aligned text, because hovers draw Markdown tables with no space between columns, or not at all."""
    rows = [_cells(point) for point in reversed(series.points[-SHOWN_VERSIONS:])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width).rstrip() for row in rows
    ]
    return [
        f"**{literal(series.title)}** {series.sparkline[-SPARKLINE_LENGTH:]}",
        "\n".join(["```text", *lines, "```"]),
    ]


def _cells(point: Point) -> tuple[str, ...]:
    author = f"by the {point.measurement.author}"
    return f"v{point.version}", format_latency(point.latency), point.change, point.date, point.commit, author
