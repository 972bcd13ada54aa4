"""Measure My Program and Optimize My Program, with the commands in kopt.toml."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any

from lsprotocol.types import MessageType, ShowDocumentParams
from pygls.uris import from_fs_path, to_fs_path

from kopt_daemon.core.errors import InputError, KoptError, SettingError, UnavailableError
from kopt_daemon.core.events import Event, Progress
from kopt_daemon.core.program import ProgramCommands, ProgramKernel, ProgramReport
from kopt_daemon.core.run import Run, RunOptions
from kopt_daemon.core.source import Source
from kopt_daemon.core.wording import counted, format_share
from kopt_daemon.report.words import describe_event, describe_program_times, format_change, format_verdict
from kopt_daemon.service.protocol import LoadRunRequest
from kopt_daemon.source.text.project_file import PROJECT_FILE, read_project_file
from kopt_lsp import advice, commands
from kopt_lsp.features import program_patch
from kopt_lsp.features.explaining import explain_program_soon
from kopt_lsp.features.optimizing import ask_editors_model, settings_with_model
from kopt_lsp.features.sync import start_over
from kopt_lsp.jobs import progress_bar
from kopt_lsp.program_state import PROGRAM
from kopt_lsp.requests import settings_for, workspace_folder
from kopt_lsp.server import Button, KoptServer
from kopt_lsp.status import TICK_SECONDS

Json = dict[str, Any]
_OPTIMIZING = "Optimizing"
_WAITING = "The search waits for replies. Save them, and choose Optimize My Program again."
_ROWS = 50
_FAILURE_WIDTH = 240


def register(server: KoptServer) -> None:
    server.program_commands |= {
        commands.PROFILE: partial(_start, server, "Measuring", _measure),
        commands.OPTIMIZE: partial(_start, server, _OPTIMIZING, _optimize),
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
        "kernels": [_row(each, state.bound_of(each)) for each in report.kernels[:_ROWS]] if report else [],
    }


def _row(kernel: ProgramKernel, bound: str | None) -> Json:
    parts = (
        format_share(kernel.share),
        format_change(kernel.speedup) if kernel.speedup else kernel.verdict,
        bound and f"{bound}-bound",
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
    server.program.advance("Waiting for your answer")
    server.program_changed()
    missing = [name for name in ("run", "build", "check") if not (file and name in file.program)]
    await server.protocol.send_request_async("kopt/askProgram", {"uri": from_fs_path(str(path)), "missing": missing})
    return _commands(folder)


_Work = Callable[[KoptServer, ProgramCommands, Callable[[Event], None]], Awaitable[None]]


def _start(server: KoptServer, activity: str, work: _Work, uri: str) -> None:
    state, folder = server.program, _folder(server, uri)
    if state.task:
        raise InputError(f"kopt is still {state.activity.lower()} the program. Wait, or cancel that.")

    async def run() -> None:
        ending, given = "Cancelled.", None
        try:
            if given := await _asked_commands(server, folder):
                await _with_progress(server, work, given)
            ending = state.step if given else ""
        except KoptError as error:
            problem = advice.problem_of(server, error)
            ending = advice.describe(problem, server.options.reviews_offers, advice.CAUSE_WIDTH)
            is_of_commands = not (problem.remedy or isinstance(error, SettingError | UnavailableError))
            if not (given and server.options.reviews_offers and is_of_commands):
                raise
            ending = _report_failure(server, given, ending)
        except Exception:
            ending = "It failed."
            raise
        finally:
            state.step = ending

    def finished(_task: asyncio.Task[None]) -> None:
        state.task = None
        server.program_changed()
        if server.is_ending:
            return
        explain_program_soon(server)
        for document in server.documents.values():
            start_over(server, document)  # The capture may have given its kernels a launch.

    state.activity, state.applied, state.is_restored = activity, None, True
    state.stop_explaining()
    state.advance("")
    state.task = server.spawn(run())
    state.task.add_done_callback(finished)
    server.program_changed()


async def _with_progress(server: KoptServer, work: _Work, given: ProgramCommands) -> None:
    """Keeps the age of a slow step up to date."""
    state = server.program
    state.advance("")
    async with progress_bar(server, f"{state.activity} the program", partial(_cancel, server)) as show:

        async def tick() -> None:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                show(state.detail)
                server.program_changed()

        ticking = server.spawn(tick())
        try:
            await work(server, given, partial(_note, server, show))
        finally:
            ticking.cancel()


def _report_failure(server: KoptServer, given: ProgramCommands, message: str) -> str:
    """The commands are asked for only once, so the message leads to them. Returns it, cut to fit."""

    async def show(path: Path) -> None:
        await server.window_show_document_async(ShowDocumentParams(path.as_uri(), take_focus=True))

    def button(title: str, path: Path) -> Button:
        def press() -> None:
            server.spawn(show(path))

        return Button(title, press)

    short, buttons = shorten(message, _FAILURE_WIDTH, placeholder="…"), []
    if short != " ".join(message.split()):
        (output := server.scratch / "output.log").write_text(f"{message}\n", "utf-8", "replace")
        buttons.append(button("Show Output", output))
    server.tell(short, MessageType.Warning, [*buttons, button("Edit Commands", Path(given.folder, PROJECT_FILE))])
    return short


def _cancel(server: KoptServer) -> None:
    if (task := server.program.task) and not task.cancelling():
        task.cancel()
    server.program.stop_explaining()
    server.program_changed()


def _note(server: KoptServer, show: Callable[[str], None], event: Event) -> None:
    state, step = server.program, (isinstance(event, Progress) and event.cause) or describe_event(event)
    if isinstance(event, Progress) and event.lasting and step != server.last_notice:
        server.last_notice = step
        server.tell(step)
    if isinstance(event, Progress) and event.usage and state.report:
        state.usages[sum(each.run_id is not None for each in state.report.kernels)] = event.usage
    elif state.activity == _OPTIMIZING:
        state.steps.append(step)
    state.advance(step)
    show(state.detail)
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

    state = server.program
    state.steps, state.usages = [], {}
    program_patch.close_review(server)
    if server.options.reviews_offers:
        server.protocol.notify("kopt/showPanel", {"uri": "", "kernel": PROGRAM})
    settings, key = await settings_with_model(server, _anchor(given), lambda step: report(Progress(message=step)))
    ask, file = partial(ask_editors_model, server), read_project_file(Path(given.folder))
    job = ProgramJob(given, settings, server.daemon, report, key, ask, on_change=partial(_show, server))
    run = await optimize_program(job, RunOptions(hint=file.hint if file else "", started_in=given.folder))
    state.result = run if run.offer else None
    state.report, state.searches = await _with_searches(server, run)
    state.step, state.usages = _WAITING if run.status == "waiting" else run.reason, {0: run.usage}
    for problem in (each.problems[-1] for each in state.searches if each.problems and each.status == "waiting"):
        server.tell(f"{problem.cause} Then choose Optimize My Program again.")
    if run.offer:
        server.spawn(program_patch.review(server, asked=False))
    elif run.status != "waiting":
        server.tell(run.reason)


async def _with_searches(server: KoptServer, run: Run) -> tuple[ProgramReport, list[Run]]:
    """Its report with what only its kernels' searches know, and those searches."""
    assert run.program
    rows, searches = list(run.program.kernels), []
    for place, row in enumerate(rows):
        with suppress(KoptError):  # The patch stands without them.
            if record := row.run_id and await server.daemon.call(LoadRunRequest(run=row.run_id)):
                searches.append(record.run)
                if (diagnosis := record.versions[0].diagnosis) and not run.program.fusion_of(row.run_id):
                    rows[place] = rows[place].model_copy(update={"bound": diagnosis.bound})
                if record.run.status == "waiting" and not record.run.offer:
                    rows[place] = rows[place].model_copy(update={"verdict": None, "reason": _WAITING})
    distinct = {each.run_id: each for each in searches}  # Fused kernels share one.
    return run.program.model_copy(update={"kernels": tuple(rows)}), list(distinct.values())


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
        report, searches = await _with_searches(server, run) if run else (None, [])
        if capture and not (run and run.started_at.timestamp() > capture.started):
            project = settings_for(server, _anchor(given))[0].project
            ranked = await asyncio.to_thread(rank, capture, lambda _folder: project)
            report = ProgramReport(commands=given, kernels=tuple(each.row for each in ranked))
        if run and not run.dismissed:
            run = (await server.daemon.call(LoadRunRequest(run=run.run_id, with_trials=False))).run
        if state.task is None and state.report is None:
            state.report, state.searches, state.usages = report, searches, {0: run.usage} if run else {}
            state.result = run if run and run.offer and program_patch.is_pending(server, run) else None
            explain_program_soon(server)
            server.program_changed()
