"""`kopt capture`: runs the user's program from this process, and ranks its kernels. It needs no daemon."""

import shlex
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

from kopt_daemon.cli.command import Answer, Session, short_path
from kopt_daemon.cli.screen import Screen
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.events import Progress
from kopt_daemon.core.wording import format_latency
from kopt_daemon.program.ranking import rank
from kopt_daemon.source.text.project_file import read_project_file
from kopt_daemon.workload.capture.demangle import demangle
from kopt_daemon.workload.capture.recording import Recording, record
from kopt_daemon.workload.capture.store import Capture, CapturedKernel, forget_captures, project_of

_SHOWN = 20
_NAME_WIDTH = 70


async def capture(session: Session) -> Answer:
    options = session.options
    command = options.program[1:] if options.program[:1] == ["--"] else options.program
    folder = Path.cwd()
    if not (command or options.forget) and (file := read_project_file(folder)) and "run" in file.program:
        command, folder = file.program["run"], file.path.parent
        session.report(Progress(message=f"Running `{shlex.join(command)}`, from {file.path}", lasting=True))
    if options.forget == bool(command):
        raise InputError(
            "Give either a program, as in `kopt capture -- ./app args` or as `run` under `[program]` in kopt.toml, "
            "or `--forget`."
        )
    if options.forget:
        count = forget_captures(project_of(Path.cwd()))
        return Answer({"forgotten": count}, lambda screen: screen.line(f"Captures of this project removed: {count}."))
    with chdir(folder):
        recording = record(command, options.only or (), options.max_buffer << 20, keep_stdout=not options.json)
    entries = _entries(recording.capture, session)
    data = {"path": str(recording.path), "failure": recording.failure, "warnings": recording.warnings}
    return Answer(
        data | {"kernels": entries}, lambda screen: _draw(screen, recording, entries), bool(recording.failure) * 1
    )


def _entries(capture: Capture, session: Session) -> list[dict[str, Any]]:
    total = sum(kernel.nanoseconds for kernel in capture.kernels)
    ranked = rank(capture, lambda folder: session.settings(folder)[0].project)
    places = {each.symbol: row.model_dump(include={"file", "line"}) for row, _, some in ranked for each in some}
    return [
        {
            "name": demangle(kernel.symbol).instance,
            "share": kernel.nanoseconds / total if total else None,
            "total_us": kernel.nanoseconds / 1000 if kernel.nanoseconds else None,
            "launches": kernel.launches,
            "recorded": bool(kernel.launch),
            "remark": _remark(kernel),
            **places[kernel.symbol],
        }
        for kernel in capture.kernels
    ]


def _remark(kernel: CapturedKernel) -> str:
    if kernel.launch is None:
        return "not recorded: --kernel records it"
    return "recorded without contents" if kernel.launch.in_graph else ""


def _draw(screen: Screen, recording: Recording, entries: Sequence[dict[str, Any]]) -> None:
    shown = [each for index, each in enumerate(entries) if index < _SHOWN or each["file"]]
    rows = [
        [
            f"{each['share']:.1%}" if each["share"] else "",
            format_latency(each["total_us"]) if each["total_us"] else "",
            str(each["launches"] or ""),
            each["name"] if len(each["name"]) <= _NAME_WIDTH else each["name"][: _NAME_WIDTH - 1] + "…",
            f"{short_path(each['file'])}:{each['line']}" if each["file"] else "",
            each["remark"] or ("" if each["file"] else "no source in this project"),
        ]
        for each in shown
    ]
    screen.table([">Share", ">GPU time", ">Launches", "Kernel", "Place", "Note"], rows)
    if len(shown) < len(entries):
        screen.line(f"{len(entries) - len(shown)} more have no source in this project; --json lists them.")
    for warning in recording.warnings:
        screen.line((f"The record may be incomplete: {warning}.", "yellow"))
    if recording.failure:
        screen.line((f"{recording.failure}. What it launched until then is kept.", "red"))
    if first := next((each for each in entries if each["file"] and not each["remark"]), None):
        screen.line(f"Start with: kopt optimize {short_path(first['file'])} --line {first['line']}")
