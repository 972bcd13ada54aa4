"""Asks for all that a plan lacks in one question, with annotations to paste.

Each guess is tried before it is offered, so that what it would reveal next is part of the same question.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kopt_daemon.core.errors import InputError, Remedy
from kopt_daemon.core.finding import Finding, QuickFix
from kopt_daemon.core.run import Problem
from kopt_daemon.core.source import Span, TextEdit
from kopt_daemon.source.annotations.parser import Annotations, with_lines
from kopt_daemon.source.launches.routes import UnplannedError
from kopt_daemon.source.text.lines import indent_at
from kopt_daemon.source.text.tokens import line_start
from kopt_daemon.workload.built_instances import built_instances
from kopt_daemon.workload.launch_guess import guess_launch
from kopt_daemon.workload.planning import KernelCompiler, KernelError, UnsupportedError

_MOST_ROUNDS = 5
_MOST_INSTANCES = 4
_SUBJECTS = {"launch": "its launch geometry", "instance": "its template arguments", "shapes": "its sizes"}


class OpenQuestion(NamedTuple):
    finding: Finding
    reason: str
    instances: Sequence[str]
    """Those that nvcc builds, if it was asked."""
    remedy: Remedy | None


def ask(
    target: KernelCompiler, annotations: Annotations, first: UnplannedError, plan: Callable[[Annotations], object]
) -> OpenQuestion:
    """`plan` raises what keeps the kernel from running under those annotations."""
    lines: dict[str, str] = {}
    built: list[str] = []
    error: InputError | KernelError | None = first
    for _ in range(_MOST_ROUNDS):
        guesses = error.guesses if isinstance(error, UnplannedError) else ()
        if not (new := {subject: each for each in guesses if (subject := _subject(each)) not in lines}):
            break
        if _SUBJECTS["instance"] in new and (built := built_instances(target.source, target.kernel, target.card.arch)):
            new[_SUBJECTS["instance"]] = "instance " + "; ".join(built[:_MOST_INSTANCES])
        if _SUBJECTS["launch"] in new:
            new[_SUBJECTS["launch"]] = guess_launch(target.source, target.kernel)
        lines |= new
        try:
            plan(with_lines(annotations, lines.values()))
            error = None
        except (InputError, KernelError) as failure:
            error = failure
    if isinstance(error, UnsupportedError) or not lines:
        obstacle = error if isinstance(error, UnsupportedError) else first
        message, fix = Problem.of(obstacle).cause, obstacle.terminal_fix
        finding = Finding(
            code="no-launch", line=target.kernel.line, severity="info", message=message, basis="predicted", fix=fix
        )
        return OpenQuestion(finding, str(obstacle), built, obstacle.remedy)
    return _question(target, first, lines, built, error)


def _subject(guess: str) -> str:
    keyword, _, item = guess.partition(" ")
    name, mark, _ = re.split(r"(\[| =|$)", item, maxsplit=1)
    return _SUBJECTS.get(keyword) or f"the {'extent' if mark == '[' else 'value'} of `{name}`"


def _question(
    target: KernelCompiler, first: UnplannedError, lines: dict[str, str], built: Sequence[str], error: Exception | None
) -> OpenQuestion:
    message = " ".join((f"{first.cause} What {_asked(list(lines))}?", *_remarks(built, error)))
    pasted = [f"// kopt: {line}" for line in lines.values()]
    fix = "\n".join(("Correct kopt's guess and paste it above the kernel, or run `kopt capture`:", *pasted))
    edits = (_insertion(target, pasted),)
    finding = Finding(
        code="no-launch",
        line=target.kernel.line,
        severity="info",
        message=message,
        basis="predicted",
        fix=fix,
        quick_fix=QuickFix(title="Insert kopt's best guess as an annotation", edits=edits),
    )
    return OpenQuestion(finding, f"{message} {fix}", built, Remedy.CAPTURE)


def _asked(subjects: Sequence[str]) -> str:
    """Like subjects are named together, as in: are the extents of `a` and `b`."""
    names: dict[str, list[str]] = {}
    for kind, _, name in (each.partition(" of ") for each in subjects):
        names.setdefault(kind, []).extend([name] * bool(name))
    parts = [f"{kind}{'s' * (len(each) > 1)} of {_listed(each)}" if each else kind for kind, each in names.items()]
    return f"{'are' if len(subjects) > 1 or subjects[0].endswith('s') else 'is'} {_listed(parts)}"


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def _remarks(built: Sequence[str], error: Exception | None) -> Iterator[str]:
    if len(built) > _MOST_INSTANCES:
        yield f"nvcc builds {len(built)} instances, and only those that you name are verified."
    if error is not None:
        yield f"The guess does not work as it stands: {error.cause if isinstance(error, InputError) else error}"


def _insertion(target: KernelCompiler, comments: Sequence[str]) -> TextEdit:
    text, kernel = target.source.text, target.kernel
    start = line_start(text, kernel.span.start)
    line = text[start : text.find("\n", start) + 1 or len(text)]
    indent, ending = indent_at(text, kernel.span.start), "\r\n" if line.endswith("\r\n") else "\n"
    return TextEdit(span=Span(start=start, end=start), text="".join(f"{indent}{each}{ending}" for each in comments))
