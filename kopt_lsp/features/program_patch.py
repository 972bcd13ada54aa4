"""The program's patch: reviewed whole, and applied as one edit with one undo."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from lsprotocol import types

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.run import Run
from kopt_daemon.report.words import format_verdict
from kopt_daemon.service.protocol import DismissRunRequest
from kopt_daemon.source.edits.diff import rebase_program
from kopt_lsp import commands, editing
from kopt_lsp.features.offers import APPLY, DISCARD, pause_in_typing, show_patch
from kopt_lsp.markup import unlinked
from kopt_lsp.program_state import PROGRAM, AppliedPatch
from kopt_lsp.server import KoptServer
from kopt_lsp.state import Document


def register(server: KoptServer) -> None:
    server.program_commands |= {
        commands.REVIEW: lambda _uri: review(server),
        commands.APPLY: lambda _uri: _apply(server),
        commands.DISCARD: lambda _uri: _discard(server),
    }
    server.painters.append(partial(_follow_applied, server))


def _waiting(server: KoptServer) -> Run:
    if server.program.result is None:
        raise InputError("No patch of the program is waiting. Choose Optimize My Program.")
    return server.program.result


def _rewrites(server: KoptServer, run: Run) -> list[editing.Rewrite]:
    assert run.offer and run.program
    snapshot = cache(partial(editing.current_snapshot, server))
    stored = tuple(each.with_keys_of(snapshot(each.path).source.text) for each in run.offer.changes)
    offer = run.offer.model_copy(update={"changes": stored})
    if (changes := rebase_program(offer, run.program, lambda path: snapshot(path).source.text)) is None:
        edited = "files" if run.program.kept_fusions else "kernels or their launches"
        raise InputError(
            f"The program's patch is held, because one of its {edited} was edited since. "
            "Undo that edit and review it again, or optimize again."
        )
    return [(snapshot(each.path), each.after) for each in changes if each.after != each.before]


def is_pending(server: KoptServer, run: Run) -> bool:
    """Whether the patch still applies, and is not in the files yet."""
    try:
        return bool(_rewrites(server, run))
    except InputError:
        return False


async def review(server: KoptServer, *, asked: bool = True) -> None:
    if not asked:
        await pause_in_typing(server)
    run = _waiting(server)
    if not (run.offer and (rewrites := _rewrites(server, run))):
        raise InputError("The program's patch is in the files already.")
    message = unlinked(
        f"{run.offer.outcome.reason} Files: {', '.join(Path(old.source.path).name for old, _ in rewrites)}."
    )
    if server.options.reviews_offers:
        files = [{"uri": old.uri, "before": old.source.text, "after": text} for old, text in rewrites]
        shown = {"verdict": format_verdict(run.offer.outcome), "message": message, "files": files, "asked": asked}
        server.protocol.notify("kopt/offer", {"uri": "", "kernel": PROGRAM} | shown)
        return
    await show_patch(server, "program", rewrites)
    if server.capability("window.show_message") is None:
        server.tell(f"{message} `{commands.APPLY}` applies it.")
        return
    actions = [types.MessageActionItem(APPLY), types.MessageActionItem(DISCARD)]
    answer = await server.window_show_message_request_async(
        types.ShowMessageRequestParams(types.MessageType.Info, message, actions)
    )
    if answer and server.program.result is run:
        await (_apply if answer.title == APPLY else _discard)(server)


async def _apply(server: KoptServer) -> None:
    run = _waiting(server)
    if rewrites := _rewrites(server, run):
        await editing.send_edit(server, rewrites, "Optimize the program")
        server.program.applied = AppliedPatch(run, [old for old, _ in rewrites])
    server.program.step = "Applied. Save all files and build to get the gain."
    _settle(server)


def _follow_applied(server: KoptServer, document: Document) -> None:
    """A patch that is undone waits again."""
    state = server.program
    if not (applied := state.applied) or all(old.uri != document.snapshot.uri for old in applied.originals):
        return
    with suppress(InputError):  # One of its files is gone.
        if any(
            editing.current_snapshot(server, old.source.path).source.text != old.source.text
            for old in applied.originals
        ):
            applied.has_arrived = True
        elif applied.has_arrived:
            state.result, state.applied, state.step = applied.run, None, ""
            server.program_changed()


async def _discard(server: KoptServer) -> None:
    run, server.program.step = _waiting(server), ""
    server.program.stop_explaining()
    _settle(server)
    await server.daemon.call(DismissRunRequest(run_id=run.run_id))


def _settle(server: KoptServer) -> None:
    server.program.result = None
    close_review(server)


def close_review(server: KoptServer) -> None:
    if server.options.reviews_offers:
        server.protocol.notify("kopt/offerClosed", {"uri": "", "kernel": PROGRAM})
    server.program_changed()
