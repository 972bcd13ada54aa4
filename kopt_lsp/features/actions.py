"""Code actions: optimize, profile, review, restore, and the quick fixes of findings."""

from collections.abc import Iterator, Sequence

from lsprotocol import types

from kopt_daemon.model.errors import InputError
from kopt_daemon.model.finding import QuickFix
from kopt_daemon.model.source import FileChange, Source
from kopt_daemon.report.words import format_verdict
from kopt_lsp import commands, editing
from kopt_lsp.features.diagnostics import for_finding
from kopt_lsp.features.history import SHOWN_VERSIONS, describe_version, other_versions
from kopt_lsp.server import KoptServer
from kopt_lsp.view import KernelView, views

Kind = types.CodeActionKind


def register(server: KoptServer) -> None:
    @server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions([Kind.QuickFix, Kind.RefactorRewrite]))
    def code_action(params: types.CodeActionParams) -> Sequence[types.CodeAction | types.Command]:
        document = server.documents.get(params.text_document.uri)
        lines = range(params.range.start.line, params.range.end.line + 1)
        selected = [view for view in (views(document) if document else ()) if _overlap(view.site.lines, lines)]
        found = [fix for view in selected for fix in _quick_fixes(server, view, lines)]
        found += [action for view in selected for action in kernel_actions(view, named=len(selected) > 1)]
        only = params.context.only
        found = [item for item in found if not only or any(_is_kind(item.kind, kind) for kind in only)]
        declared = server.capability("text_document.code_action")
        if declared and not declared.code_action_literal_support:
            return [
                types.Command(item.title, c.command, arguments=c.arguments) for item in found if (c := item.command)
            ]
        return found


def kernel_actions(view: KernelView, *, named: bool = False) -> list[types.CodeAction]:
    site, job = view.site, view.state.job
    entries: list[tuple[str, ...]] = []
    if job is None or job.automatic:
        entries += [("Optimize this kernel", commands.OPTIMIZE), ("Profile this kernel", commands.PROFILE)]
    else:
        entries.append((f"Cancel {job.activity.lower()}", commands.CANCEL))
    if view.offer:
        entries.append((f"Review the result: {format_verdict(view.offer.outcome)}", commands.REVIEW))
    for point in other_versions(view)[:SHOWN_VERSIONS]:
        entries.append((f"Restore {describe_version(point)}", commands.RESTORE, point.measurement.fingerprint))
    suffix = f" ({site.kernel.name})" if named else ""
    return [
        types.CodeAction(title + suffix, Kind.RefactorRewrite, command=commands.command(title, name, site, *more))
        for title, name, *more in entries
    ]


def _overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


def _is_kind(kind: str | None, wanted: str) -> bool:
    return kind is not None and (kind == wanted or kind.startswith(wanted + "."))


def _quick_fixes(server: KoptServer, view: KernelView, lines: range) -> Iterator[types.CodeAction]:
    """A prediction's fix stays on offer after a measurement has replaced the prediction."""
    titles = set()
    for learned in (view.state.diagnosis, view.state.report):
        if learned is None or not view.site.same_code(learned.site):
            continue
        for finding in learned.value.findings:
            fix, line = finding.quick_fix, view.site.follow(learned.site, finding.line)
            if fix is None or line is None or line - 1 not in lines or fix.title in titles:
                continue
            try:
                rewrites = editing.rebased(server, [_change(learned.site.source, fix)], view.site.kernel.name)
            except InputError:
                continue  # A Python file's strings cannot hold this fix.
            if rewrites:
                titles.add(fix.title)
                solved = for_finding(view.site.snapshot.index, finding.model_copy(update={"line": line}))
                edit = editing.workspace_edit(server, rewrites)
                yield types.CodeAction(fix.title, Kind.QuickFix, [solved], is_preferred=True, edit=edit)


def _change(source: Source, fix: QuickFix) -> FileChange:
    text = source.text
    for edit in sorted(fix.edits, key=lambda edit: -edit.span.start):
        text = text[: edit.span.start] + edit.text + text[edit.span.end :]
    return FileChange(path=source.path, before=source.text, after=text)
