"""A problem in the editor's own terms: its cause, what to do next, and a button that does it."""

from collections.abc import Sequence
from functools import partial
from textwrap import shorten
from typing import NamedTuple

from lsprotocol import types

from kopt_daemon.core.errors import KoptError, Remedy, SettingError
from kopt_daemon.core.run import Problem
from kopt_lsp import commands
from kopt_lsp.program_state import PROGRAM
from kopt_lsp.requests import options_by_setting
from kopt_lsp.server import Button, KoptServer
from kopt_lsp.view import MEASURE_PROGRAM, KernelView

API_KEY = "apiKey"
"""Not an option: the client keeps keys, and asks for one when it is told to open this."""
CAUSE_WIDTH = 200
"""A notification has room for a few lines. The panel and the hover have the whole cause."""


class Advice(NamedTuple):
    sentence: str
    button: str
    option: str | None = None
    command: str | None = None


ADVICE = {
    Remedy.API_KEY: Advice("Set the API key.", "Set API Key", API_KEY),
    Remedy.BASE_URL: Advice("Check the setting `kopt.baseUrl`, and that the server runs.", "Open Setting", "baseUrl"),
    Remedy.MODEL: Advice("Check the settings `kopt.model` and `kopt.baseUrl`.", "Open Setting", "model"),
    Remedy.OUTPUT_LIMIT: Advice(
        "Raise `kopt.maxOutputTokens`, or lower `kopt.effort`.", "Open Setting", "maxOutputTokens"
    ),
    Remedy.SECONDS: Advice("If it needs longer, raise `kopt.maxSeconds`.", "Open Setting", "maxSeconds"),
    Remedy.DEVICE: Advice("The setting `kopt.device` chooses the device.", "Open Setting", "device"),
    Remedy.SHAPES: Advice("Give a smaller size with `// kopt: shapes`.", "Add Annotation", command=commands.ANNOTATE),
    Remedy.CAPTURE: Advice(MEASURE_PROGRAM, ""),
    Remedy.RESUME: Advice("Resume continues the search.", "Resume", command=commands.RESUME),
    Remedy.TRUST: Advice("Optimize again to allow it.", "Optimize", command=commands.OPTIMIZE),
    Remedy.RETRY: Advice("Finished work is saved, and kopt starts it again when it is needed.", ""),
}


class OptionProblem(Problem):
    option: str


def problem_of(server: KoptServer, error: KoptError) -> Problem:
    """A value that one of the editor's settings gave is blamed on that setting, not on the variable behind it."""
    if isinstance(error, SettingError) and (option := options_by_setting(server.options).get(error.setting)):
        cause = f"The setting `kopt.{option}` is {error.shown}. Set it to {error.expected}."
        return OptionProblem(message=cause, cause=cause, option=option)
    return Problem.of(error)


def describe(problem: Problem, keeps_keys: bool = True, width: int | None = None) -> str:
    """A client that does not keep keys takes them from the environment, so the terminal's words hold there."""
    cause = shorten(problem.cause, width, placeholder="…") if width and problem.remedy else problem.cause
    if problem.remedy is Remedy.API_KEY and not keeps_keys:
        return cause + problem.message.removeprefix(problem.cause)
    return f"{cause} {ADVICE[problem.remedy].sentence}" if problem.remedy else cause


def report(server: KoptServer, view: KernelView, problem: Problem, more: Sequence[Button] = ()) -> None:
    message = f"{view.site.kernel.name}: {describe(view.worded(problem), server.options.reviews_offers, CAUSE_WIDTH)}"
    buttons = {button.title: button for button in (*_buttons(server, view, problem), *more)}
    server.tell(message, types.MessageType.Warning, list(buttons.values()))


def report_error(server: KoptServer, error: KoptError, once: bool = False) -> None:
    """`once` is for work that the user did not ask for, where every kernel and every save would meet it again."""
    problem = problem_of(server, error)
    message = describe(problem, server.options.reviews_offers, CAUSE_WIDTH)
    (server.tell_once if once else server.tell)(message, types.MessageType.Warning, _buttons(server, None, problem))


def setting_button(server: KoptServer, title: str, option: str) -> Button:
    return Button(title, partial(server.protocol.notify, "kopt/openSetting", {"name": option}))


def _buttons(server: KoptServer, view: KernelView | None, problem: Problem) -> list[Button]:
    if isinstance(problem, OptionProblem):
        return [setting_button(server, "Open Setting", problem.option)]
    advice = ADVICE[problem.remedy] if problem.remedy else None
    if advice and advice.option:
        return [setting_button(server, advice.button, advice.option)]
    if view and advice and advice.command:
        return [commands.button(server, advice.button, advice.command, view.site)]
    if not (view and (view.question or problem.remedy is Remedy.CAPTURE)):
        return []
    measure = partial(server.commands[commands.PROFILE], view.site.snapshot.uri, PROGRAM)
    annotate = [commands.button(server, "Add Annotation", commands.ANNOTATE, view.site)] if view.guess else []
    return [*annotate, Button("Measure My Program", measure)]
