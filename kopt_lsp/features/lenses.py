"""The line above each kernel."""

import operator

from lsprotocol import types

from kopt_daemon.report.words import format_verdict
from kopt_lsp import commands
from kopt_lsp.server import KoptServer
from kopt_lsp.summary import figures, headline, launch_origin
from kopt_lsp.view import KernelView, views
from kopt_lsp.wire import EncodedList, encode_items


def register(server: KoptServer) -> None:
    @server.feature(types.TEXT_DOCUMENT_CODE_LENS)
    def code_lens(params: types.CodeLensParams) -> EncodedList:
        document = server.documents.get(params.text_document.uri)
        return EncodedList([_lenses(view) for view in (views(document) if document else ())])

    server.painters.append(
        lambda _document: server.ask_to_refresh(
            types.WORKSPACE_CODE_LENS_REFRESH, "workspace.code_lens.refresh_support"
        )
    )


def _lenses(view: KernelView) -> bytes:
    """A large file has over a thousand lenses and is asked for them at every change, so each kernel keeps its last."""
    site, state = view.site, view.state
    # All that `entries` reads. Each is replaced, never changed, so identity tells whether the lenses still hold.
    basis = (site, state.job, state.timed, state.diagnosis, state.review, state.report, view.offer)
    if state.lenses is None or not all(map(operator.is_, state.lenses[0], basis)):
        place = types.Range(start := site.snapshot.index.position(site.span.start), start)
        made = [types.CodeLens(place, commands.command(title, name, site)) for title, name in entries(view)]
        state.lenses = (basis, encode_items(made))
    return state.lenses[1]


def entries(view: KernelView) -> list[tuple[str, str]]:
    """Each lens's title and command. A narrow editor cuts the line short, so what needs an answer stands first."""
    job = view.state.job
    cancel = [(f"Cancel {job.activity.lower()}", commands.CANCEL)] if job else []
    review = [(f"Review: {format_verdict(view.offer.outcome)}", commands.REVIEW)] if view.offer else []
    if job and not job.automatic:
        return [*cancel, *review, (headline(view), commands.HISTORY), ("History", commands.HISTORY)]
    buttons = [("Optimize", commands.OPTIMIZE), ("Profile", commands.PROFILE), ("History", commands.HISTORY), *cancel]
    if view.timed and (origin := launch_origin(view)):
        return [*review, (figures(view), commands.HISTORY), *buttons, (origin, commands.HISTORY)]
    return [*review, (headline(view), commands.HISTORY), *buttons]
