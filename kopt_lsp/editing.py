"""Changes to the user's buffers. The server never writes a file."""

import os
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.uris import from_fs_path

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.finding import QuickFix
from kopt_daemon.core.run import Offer
from kopt_daemon.core.source import FileChange, Source
from kopt_daemon.source.edits.diff import minimal_edits, rebase, rebase_offer
from kopt_daemon.source.text.files import read_source
from kopt_daemon.source.text.lines import apply_replacements
from kopt_lsp.requests import take_snapshot
from kopt_lsp.server import Button, KoptServer
from kopt_lsp.snapshot import Snapshot
from kopt_lsp.state import Document

Rewrite = tuple[Snapshot, str]
"""A document as it stands, and the text that it should have."""


def change_of(source: Source, fix: QuickFix) -> FileChange:
    after = apply_replacements(source.text, ((edit.span.start, edit.span.end, edit.text) for edit in fix.edits))
    return FileChange(path=source.path, before=source.text, after=after)


def rebased(server: KoptServer, changes: Sequence[FileChange], kernel_name: str) -> list[Rewrite] | None:
    """The changes on top of what the user typed meanwhile, or None if that touched the kernel or its launches."""
    rewrites = []
    for change in changes:
        snapshot = current_snapshot(server, change.path)
        text = rebase(change, snapshot.source.text, kernel_name)
        if text is None:
            return None
        rewrites.append((snapshot, text))
    return rewrites


def rebased_offer(server: KoptServer, offer: Offer, kernel_name: str) -> list[Rewrite] | None:
    """The same for an offer, whose other files are read from their buffers where they are open."""
    snapshot = cache(partial(current_snapshot, server))
    changes = rebase_offer(offer, lambda path: snapshot(path).source.text, kernel_name)
    if changes is None:
        return None
    return [(snapshot(change.path), change.after) for change in changes if change.after != change.before]


def workspace_edit(server: KoptServer, rewrites: Sequence[Rewrite]) -> types.WorkspaceEdit:
    """One edit, so one undo step. Where it can, it names each version, so a client refuses it on newer text."""
    declared = server.capability("workspace.workspace_edit")
    # The protocol promises only plain `changes` of a client that declares neither.
    if not (declared and (declared.document_changes or declared.resource_operations)):
        return types.WorkspaceEdit(changes={snapshot.uri: _edits(snapshot, text) for snapshot, text in rewrites})
    return types.WorkspaceEdit(
        document_changes=[
            types.TextDocumentEdit(
                types.OptionalVersionedTextDocumentIdentifier(snapshot.uri, snapshot.version), _edits(snapshot, text)
            )
            for snapshot, text in rewrites
        ]
    )


async def apply(server: KoptServer, document: Document, rewrites: Sequence[Rewrite], label: str) -> None:
    # Other files are read from disk, so until they are saved a measurement would pair the new kernel with old launches.
    elsewhere = [
        Path(snapshot.source.path).name
        for snapshot, _ in rewrites
        if snapshot.source.path != document.snapshot.source.path
    ]
    document.measure_after_change = not elsewhere
    try:
        await send_edit(server, rewrites, label)
    except InputError:
        document.measure_after_change = False
        raise
    if elsewhere:
        message = f"The edit also changed the launch in {', '.join(elsewhere)}. The files only work together: save all."
        server.tell(message, buttons=[Button("Save All", partial(server.protocol.notify, "kopt/saveAll", {}))])


async def send_edit(server: KoptServer, rewrites: Sequence[Rewrite], label: str) -> None:
    params = types.ApplyWorkspaceEditParams(workspace_edit(server, rewrites), label=label)
    try:
        result = await server.workspace_apply_edit_async(params)
    except JsonRpcException as error:
        result = types.ApplyWorkspaceEditResult(False, f"it answered “{error.message}”")
    if not result.applied:
        reason = result.failure_reason or "the text changed at the same moment"
        raise InputError(f"The editor did not take the edit: {reason}. Nothing is lost; try again.")


def _edits(snapshot: Snapshot, text: str) -> list[types.TextEdit]:
    edits = minimal_edits(snapshot.source.text, text)
    return [types.TextEdit(snapshot.index.range(edit.span), edit.text) for edit in edits]


def current_snapshot(server: KoptServer, path: str) -> Snapshot:
    for document in server.documents.values():
        if document.is_open and os.path.realpath(document.snapshot.source.path) == os.path.realpath(path):
            return document.snapshot
    return take_snapshot(server, from_fs_path(path) or path, None, read_source(path))
