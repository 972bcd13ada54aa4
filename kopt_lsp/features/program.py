"""Measure My Program and Optimize My Program, with the commands in kopt.toml."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lsprotocol.types import MessageType
from pygls.uris import from_fs_path, to_fs_path

from kopt_daemon.core.errors import InputError, KoptError
from kopt_daemon.core.events import Event, Progress
from kopt_daemon.core.program import ProgramCommands, ProgramKernel, ProgramReport
from kopt_daemon.core.run import RunOptions
from kopt_daemon.core.source import Source
from kopt_daemon.core.wording import counted, format_share
from kopt_daemon.report.words import describe_event, describe_program_times, format_change, format_verdict
from kopt_daemon.service.protocol import LoadRunRequest
from kopt_daemon.source.text.project_file import PROJECT_FILE, read_project_file
from kopt_lsp import advice, commands
from kopt_lsp.features import program_patch
from kopt_lsp.features.optimizing import ask_editors_model, settings_with_model
from kopt_lsp.features.sync import start_over
from kopt_lsp.jobs import progress_bar
from kopt_lsp.program_state import PROGRAM
from kopt_lsp.requests import settings_for, workspace_folder
from kopt_lsp.server import Button, KoptServer

Json = dict[str, Any]
_ROWS = 50


def register(server: KoptServer) -> None:
    server.program_commands |= {
        commands.PROFILE: partial(_start, server, "Measuring", _measure),
        commands.OPTIMIZE: partial(_start, server, "Optimizing", _optimize),
        commands.CANCEL: lambda _uri: _cancel(server),
    }

    @server.feature("kopt/program")
    def program(_params: Any) -> Json:
        _restore_once(server)
        return _view(server)

    server.painters.append(lambda _document: _restore_once(server))
    server.program_painters.append(lambda: server.protocol.notify("kopt/programChanged", _view(server)))


def _view(server: KoptServer) -> Json:
    state = server.program
    report, offer = state.report, state.result and state.result.offer
    return {
        "status": state.status,
        "running": state.task is not None,
        "result": format_verdict(offer.outcome) if offer else None,
        "times": describe_program_times(report) if report else [],
        "kernels": [_row(each) for each in report.kernels[:_ROWS]] if report else [],
    }


def _row(kernel: ProgramKernel) -> Json:
    parts = (
        format_share(kernel.share),
        kernel.bound and f"{kernel.bound}-bound",
        format_change(kernel.speedup) if kernel.speedup else kernel.verdict,
    )
    place = {"uri": kernel.file and from_fs_path(kernel.file), "line": (kernel.line or 1) - 1}
    return {"name": kernel.name, "summary": " · ".join(filter(None, parts)), "reason": kernel.reason, **place}


def _folder(server: KoptServer, uri: str) -> Path:
    """Where to look for kopt.toml from: the document's folder, or else the workspace."""
    if path := uri and to_fs_path(uri):
        return Path(path).parent
    if not server.workspace.root_path:
        raise InputError("kopt does not know which project you mean. Open its folder, or one of its files.")
    return Path(server.workspace.root_path)


def _commands(folder: Path) -> ProgramCommands | None:
    file = read_project_file(folder)
    if file is None or "run" not in file.program:
        return None
    return ProgramCommands.model_validate({"folder": str(file.path.parent), **file.program})


async def _asked_commands(server: KoptServer, folder: Path) -> ProgramCommands | None:
    """None if the user does not give them."""
    if known := _commands(folder):
        return known
    file = read_project_file(folder)
    path = file.path if file else Path(workspace_folder(server, folder) or folder, PROJECT_FILE)
    if not server.options.reviews_offers:
        raise InputError(f'Put `[program]` and `run = "./app args"` into {path}, with `build` and `check` if you can.')
    server.program.step = "Waiting for your answer"
    missing = [name for name in ("run", "build", "check") if not (file and name in file.program)]
    await server.protocol.send_request_async("kopt/askProgram", {"uri": from_fs_path(str(path)), "missing": missing})
    return _commands(folder)


_Work = Callable[[KoptServer, ProgramCommands, Callable[[Event], None]], Awaitable[None]]


def _start(server: KoptServer, activity: str, work: _Work, uri: str) -> None:
    state, folder = server.program, _folder(server, uri)
    if state.task:
        raise InputError(f"kopt is still {state.activity.lower()} the program. Wait, or cancel that.")

    async def run() -> None:
        ending = "Cancelled."
        try:
            if given := await _asked_commands(server, folder):
                async with progress_bar(server, f"{activity} the program", partial(_cancel, server)) as show:
                    await work(server, given, partial(_note, server, show))
            ending = state.step if given else ""
        except KoptError as error:
            ending = advice.describe(advice.problem_of(server, error), server.options.reviews_offers)
            raise
        except Exception:
            ending = "It failed."
            raise
        finally:
            state.step = ending

    def finished(_task: asyncio.Task[None]) -> None:
        state.task = None
        server.program_changed()
        for document in () if server.is_ending else server.documents.values():
            start_over(server, document)  # The capture may have given its kernels a launch.

    state.activity, state.step, state.is_restored = activity, "", True
    state.task = server.spawn(run())
    state.task.add_done_callback(finished)
    server.program_changed()


def _cancel(server: KoptServer) -> None:
    if (task := server.program.task) and not task.cancelling():
        task.cancel()
        server.program_changed()


def _note(server: KoptServer, show: Callable[[str], None], event: Event) -> None:
    server.program.step = step = (isinstance(event, Progress) and event.cause) or describe_event(event)
    if isinstance(event, Progress) and event.lasting and step != server.last_notice:
        server.last_notice = step
        server.tell(step)
    show(server.program.step)
    server.program_changed()


def _show(server: KoptServer, report: ProgramReport) -> None:
    server.program.report = report
    server.program_changed()


def _anchor(given: ProgramCommands) -> Source:
    return Source(path=str(Path(given.folder, PROJECT_FILE)), text="")


async def _measure(server: KoptServer, given: ProgramCommands, report: Callable[[Event], None]) -> None:
    from kopt_daemon.program.measuring import ProgramJob, profile_program

    settings = settings_for(server, _anchor(given))[0]
    found, _ = await profile_program(
        ProgramJob(given, settings, server.daemon, report, on_change=partial(_show, server))
    )
    server.program.step = f"Measured {counted(len(found.kernels), 'kernel')}."
    first = f"{found.kernels[0].name} takes {found.kernels[0].share:.0%} of the program's GPU time."
    optimize = partial(server.commands[commands.OPTIMIZE], from_fs_path(_anchor(given).path), PROGRAM)
    server.tell(first, MessageType.Info, [Button("Optimize My Program", optimize)])


async def _optimize(server: KoptServer, given: ProgramCommands, report: Callable[[Event], None]) -> None:
    from kopt_daemon.program.measuring import ProgramJob
    from kopt_daemon.program.optimizing import optimize_program

    program_patch.close_review(server)
    settings, key = await settings_with_model(server, _anchor(given), lambda step: report(Progress(message=step)))
    ask, file = partial(ask_editors_model, server), read_project_file(Path(given.folder))
    job = ProgramJob(given, settings, server.daemon, report, key, ask, on_change=partial(_show, server))
    run = await optimize_program(job, RunOptions(hint=file.hint if file else "", started_in=given.folder))
    server.program.step, server.program.result = run.reason, run if run.offer else None
    if run.offer:
        server.spawn(program_patch.review(server, asked=False))
    else:
        server.tell(run.reason)


def _restore_once(server: KoptServer) -> None:
    if not server.program.is_restored:
        server.program.is_restored = True
        server.spawn(_restore(server))


async def _restore(server: KoptServer) -> None:
    """The last run, or the last capture if that is newer, as after a reload of the window."""
    with suppress(KoptError):
        if (given := _commands(_folder(server, ""))) is None:
            return
        from kopt_daemon.program.optimizing import latest_program_run
        from kopt_daemon.program.ranking import rank
        from kopt_daemon.workload.capture.store import stored_captures

        captures = (each.capture for each in stored_captures())
        capture = next((each for each in captures if (each.folder, each.command) == (given.folder, given.run)), None)
        run, state = await latest_program_run(server.daemon, given), server.program
        report = run.program if run else None
        if capture and not (run and run.started_at.timestamp() > capture.started):
            project = settings_for(server, _anchor(given))[0].project
            ranked = await asyncio.to_thread(rank, capture, lambda _folder: project)
            report = ProgramReport(commands=given, kernels=tuple(each.row for each in ranked))
        if run and not run.dismissed:
            run = (await server.daemon.call(LoadRunRequest(run=run.run_id, with_trials=False))).run
        if state.task is None and state.report is None:
            state.report = report
            state.result = run if run and run.offer and program_patch.is_pending(server, run) else None
            server.program_changed()
