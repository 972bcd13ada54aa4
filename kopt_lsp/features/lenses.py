"""The line above each kernel."""

from lsprotocol import types

from kopt_daemon.report.words import format_verdict
from kopt_lsp import commands
from kopt_lsp.server import KoptServer
from kopt_lsp.summary import headline
from kopt_lsp.view import KernelView, views


def register(server: KoptServer) -> None:
    @server.feature(types.TEXT_DOCUMENT_CODE_LENS)
    def code_lens(params: types.CodeLensParams) -> list[types.CodeLens]:
        document = server.documents.get(params.text_document.uri)
        return [lens for view in views(document) for lens in lenses(view)] if document else []

    server.painters.append(
        lambda _document: server.ask_to_refresh(
            types.WORKSPACE_CODE_LENS_REFRESH, "workspace.code_lens.refresh_support"
        )
    )


def lenses(view: KernelView) -> list[types.CodeLens]:
    start = view.site.snapshot.index.position(view.site.kernel.span.start)
    place = types.Range(start, start)
    return [types.CodeLens(place, commands.command(title, name, view.site)) for title, name in _entries(view)]


def _entries(view: KernelView) -> list[tuple[str, str]]:
    job = view.state.job
    entries = [(headline(view), commands.HISTORY)]
    if job is None or job.automatic:
        if view.offer:
            entries.append((f"Review: {format_verdict(view.offer.outcome)}", commands.REVIEW))
        entries += [("Optimize", commands.OPTIMIZE), ("Profile", commands.PROFILE)]
    entries.append(("History", commands.HISTORY))
    return [*entries, (f"Cancel {job.activity.lower()}", commands.CANCEL)] if job else entries
