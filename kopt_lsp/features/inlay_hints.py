"""Each hot line's share of the time, at its end."""

from lsprotocol import types

from kopt_lsp.server import KoptServer
from kopt_lsp.state import Document
from kopt_lsp.view import views

SMALLEST_SHARE = 0.05


def register(server: KoptServer) -> None:
    @server.feature(types.TEXT_DOCUMENT_INLAY_HINT)
    def inlay_hint(params: types.InlayHintParams) -> list[types.InlayHint]:
        document = server.documents.get(params.text_document.uri)
        return hints(document, range(params.range.start.line, params.range.end.line + 1)) if document else []

    server.painters.append(
        lambda _document: server.ask_to_refresh(
            types.WORKSPACE_INLAY_HINT_REFRESH, "workspace.inlay_hint.refresh_support"
        )
    )


def hints(document: Document, lines: range) -> list[types.InlayHint]:
    return [
        types.InlayHint(
            document.snapshot.index.line_range(line - 1).end,
            f"{share:.0%} of {'time' if line - 1 in view.site.lines else view.site.kernel.name}",
            tooltip=f"This line's share of the stall samples in {view.site.kernel.name}",
            padding_left=True,
        )
        for view in views(document)
        for line, share in sorted(view.line_shares().items())
        if share >= SMALLEST_SHARE and line - 1 in lines
    ]
