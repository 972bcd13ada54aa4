"""The line above each kernel."""

import operator

from lsprotocol import types

from kopt_daemon.core.wording import format_share
from kopt_daemon.report.words import format_verdict
from kopt_lsp import commands
from kopt_lsp.program_state import PROGRAM
from kopt_lsp.server import KoptServer
from kopt_lsp.status import Phase, activity_of, job_details, status_of
from kopt_lsp.summary import figures, headline, launch_origin
from kopt_lsp.view import KernelView, views
from kopt_lsp.wire import EncodedList, encode_items


def register(server: KoptServer) -> None:
    @server.feature(types.TEXT_DOCUMENT_CODE_LENS)
    def code_lens(params: types.CodeLensParams) -> EncodedList:
        document = server.documents.get(params.text_document.uri)
        shown = views(document) if document and document.is_open else ()
        share_of, is_patched = server.program.share_of, server.program.applied is not None
        return EncodedList([_lenses(view, share_of(view.site.kernel), is_patched) for view in shown])

    server.painters.append(
        lambda _document: server.ask_to_refresh(
            types.WORKSPACE_CODE_LENS_REFRESH, "workspace.code_lens.refresh_support"
        )
    )


def _lenses(view: KernelView, share: float | None, is_patched: bool) -> bytes:
    """A large file has over a thousand lenses and is asked for them at every change, so each kernel keeps its last."""
    site, state = view.site, view.state
    # All that `entries` reads of a kernel with no job and no search. Each is replaced, never changed.
    basis = (site, state.job, state.timed, state.diagnosis, state.review, state.report, state.result, share, is_patched)
    if state.lenses is None or state.job or state.search or not all(map(operator.is_, state.lenses[0], basis)):
        place = types.Range(start := site.snapshot.index.position(site.span.start), start)
        made = [types.CodeLens(place, commands.command(title, name, site)) for title, name in entries(view)]
        if share is not None:
            # Early, where a window that is shared with the panel still shows it.
            title = f"{'was ' if is_patched else ''}{format_share(share)} of GPU time"
            at = len(made) if state.searching else 1
            made.insert(at, types.CodeLens(place, commands.command(title, commands.HISTORY, site)))
        elif view.question and not state.job:
            measure = types.Command("Measure my program", commands.PROFILE, arguments=[site.snapshot.uri, PROGRAM])
            # Beside the other way forward, where a narrow window still shows it.
            names = [each.command and each.command.command for each in made]
            after = names.index(commands.ANNOTATE) if commands.ANNOTATE in names else 0
            made.insert(after + 1, types.CodeLens(place, measure))
        state.lenses = (basis, encode_items(made))
    return state.lenses[1]


def entries(view: KernelView) -> list[tuple[str, str]]:
    """Each lens's title and command. What changes often stands last, so that no button moves from under the mouse."""
    job, status, result = view.state.job, status_of(view), view.waiting_result
    review = [(f"Review: {format_verdict(result.offer.outcome)}", commands.REVIEW)] if result else []
    cancel = [(f"Cancel {job.activity.lower()}", commands.CANCEL)] if job and not job.task.cancelling() else []
    if job and status.phase is Phase.WORKING:
        details = " · ".join(job_details(view.state, job))
        doing = [(f"{activity_of(job)}…", commands.HISTORY), *cancel, *review]
        return [*doing, (details, commands.HISTORY)] if details else doing
    first = [("Optimize", commands.OPTIMIZE), *review]
    if status.phase is Phase.HELD:
        first.append(("Result held", commands.REVIEW))
    if status.phase is Phase.STOPPED:
        first.append((status.text, commands.HISTORY))
    if (search := view.unfinished_search) and search.run_id:
        first.append(("Resume", commands.RESUME))
    if view.guess:
        first.append(("Add annotation", commands.ANNOTATE))
    buttons = [("Profile", commands.PROFILE), ("History", commands.HISTORY), *cancel]
    if view.timed and (origin := launch_origin(view)):
        return [*first, (figures(view), commands.HISTORY), *buttons, (origin, commands.HISTORY)]
    return [*first, (headline(view), commands.HISTORY), *buttons]
