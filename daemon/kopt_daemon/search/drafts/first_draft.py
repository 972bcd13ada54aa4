"""Chooses who writes the kernel and its reference, and returns a draft only once it is checked."""

import importlib.util
import os
import re
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from kopt_daemon.core.choices import KEY_SETTINGS
from kopt_daemon.core.errors import InputError, UnavailableError
from kopt_daemon.core.events import Progress, Report
from kopt_daemon.core.home import state_folder
from kopt_daemon.core.settings import Settings
from kopt_daemon.core.source import Source
from kopt_daemon.core.task import FirstDraft, Reference, Task, Writers
from kopt_daemon.devices.executor import Executor
from kopt_daemon.llm.errors import ReplyPendingError
from kopt_daemon.llm.providers import Provider
from kopt_daemon.search.drafts.builtin import BuiltInOperator, built_in_operators
from kopt_daemon.search.drafts.checking import Checker, Drafted, UnconfinedError, task_shapes
from kopt_daemon.search.drafts.writing import DraftWriter, NoDraftError
from kopt_daemon.source.annotations.lines import without_annotations
from kopt_daemon.source.annotations.parser import read_annotations
from kopt_daemon.source.declarations.kernels import find_kernels, select_kernels, without_harness
from kopt_daemon.source.text.decoding import read_text

Devices = Callable[[Settings], Awaitable[Executor]]

_NEEDS_TORCH = "Checking a draft against a reference needs PyTorch. Install torch beside kopt."
_SETUP_FILE = re.compile(r"(?im)^([ \t/*!]*@?kopt\W+setup[: \t]+)(.+?\.py)(?=:)")


def validate(task: Task) -> None:
    """The faults that can be found with no device and no model."""
    if operator := _operator(task):
        operator.dtypes(task)
        task_shapes(task, operator.dimensions)
    elif not (task.seed or task.reference or task.description or task.signature):
        raise InputError(
            f"`{task.operator}` is not built in ({', '.join(built_in_operators())}), and nothing says what it does. "
            "Describe it with --task, --spec, --reference or --from-cu."
        )


async def first_draft(
    task: Task, settings: Settings, devices: Devices, provider: Provider | None, report: Report
) -> FirstDraft:
    with tempfile.TemporaryDirectory(dir=state_folder("drafts")) as scratch:
        checker = Checker(task, settings.project, await devices(settings), Path(scratch))
        if provider:
            checker.executor.facts.require_confinement()
        drafter = _Drafter(task, settings, devices, checker, report)
        if task.seed:
            return await drafter.from_seed(task.seed)
        return await (drafter.from_model(provider) if provider else drafter.from_operator())


def _operator(task: Task) -> BuiltInOperator | None:
    """The user's own reference or kernel decides what an operator means, whatever its name."""
    return None if task.reference or task.seed else _described_operator(task)


def _described_operator(task: Task) -> BuiltInOperator | None:
    """The built-in one of that name, unless the task says more than that it is wanted."""
    operator = built_in_operators().get(task.operator.lower())
    return operator if operator and not operator.unmet(task) else None


def _needs_a_model(task: Task) -> UnavailableError:
    cause = f"Only a model can write `{task.operator}`; {', '.join(built_in_operators())} need none."
    if (operator := built_in_operators().get(task.operator.lower())) and not task.reference:
        cause = (
            f"The built-in {operator.name} is {operator.meaning}, and only a model can follow the rest of the task: "
            f"`{operator.unmet(task)[:200]}`. If the built-in one is what you mean, move those words to --hint."
        )
    fix = f"For a model, set {KEY_SETTINGS}, or pass --llm manual:DIR. Or start from a kernel with --from-cu."
    return UnavailableError(f"{cause} {fix}")


def _copied(seed: Source, path: str) -> Source:
    """The copy may lie in another folder, from which the paths in its annotations would lead nowhere."""

    def moved(setup: re.Match[str]) -> str:
        return setup[1] + os.path.relpath(Path(seed.path).parent / setup[2], Path(path).parent)

    text = without_annotations(seed.text, lambda line: line.keyword == "reference")
    return Source(path=path, text=_SETUP_FILE.sub(moved, text))


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


class _Drafter:
    def __init__(self, task: Task, settings: Settings, devices: Devices, checker: Checker, report: Report) -> None:
        self._settings, self._devices, self._report = settings, devices, report
        self._notes: list[str] = []
        self._operator = operator = _operator(task)
        if operator:
            # The usual shapes fill a GPU. Written into the file, they would have to be verified as they stand.
            usual = operator.shapes if checker.executor.facts.is_gpu else None
            task = task.model_copy(update={"shapes": task.shapes or usual, "dtypes": operator.dtypes(task)})
        self._task, self._checker = task, replace(checker, task=task)

    async def from_operator(self) -> FirstDraft:
        if not (operator := self._operator):
            raise _needs_a_model(self._task)
        source = Source(path=self._task.path, text=operator.kernel(self._task.dtypes))
        draft = Drafted(source, find_kernels(source, self._settings.project)[0]).annotated([operator.extents])
        reference = self._optional_reference(operator)
        return self._result(await self._check(draft, reference), "kopt", reference)

    async def from_seed(self, seed: Source) -> FirstDraft:
        task, project = self._task, self._settings.project
        kernels = without_harness(seed, select_kernels(seed, task.kernel, None, project))
        named = [kernel for kernel in kernels if kernel.name == task.operator] or kernels
        if len(named) > 1:
            listed = ", ".join(kernel.qualified_name for kernel in named[:12])
            raise InputError(f"{seed.path} holds several kernels: {listed}. Choose one with --kernel.")
        kernel, reference = named[0], task.reference
        operator = _described_operator(task)
        if reference is None and (own := read_annotations(seed, kernel).functions.get("reference")):
            path, _, function = own.rpartition(":")
            reference = Reference(path=path, text=read_text(Path(path)), function=function, author="user")
        parameters = {parameter.name for parameter in kernel.parameters}
        if reference is None and operator and parameters == {*operator.tensors, *operator.dimensions}:
            reference = self._optional_reference(operator)
        elif reference is None:
            self._notes.append("With no --reference, your kernel itself is the truth for every proposal.")
        source = _copied(seed, task.path)
        copied = find_kernels(source, project)[find_kernels(seed, project).index(kernel)]
        try:
            return self._result(await self._check(Drafted(source, copied), reference), "user", reference)
        except InputError as error:
            raise InputError(str(error).replace(task.path, seed.path)) from None

    async def from_model(self, provider: Provider) -> FirstDraft:
        if not _has_torch():
            self._notes.append(f"The model was not asked for a first draft. {_NEEDS_TORCH}")
            if not self._operator:
                raise UnavailableError(_NEEDS_TORCH)
            return await self.from_operator()
        task, operator = self._task, self._operator
        parameters, extents = (operator.parameters(task.dtypes), operator.extents) if operator else (None, None)
        writer = DraftWriter(task, parameters, self._settings, provider, self._report)
        try:
            given = self._built_in_reference(operator) if operator else task.reference
            draft, reference = await writer.kernel(given or await writer.reference(), extents, self._check)
            result = self._result(draft, "model", reference)
        except ReplyPendingError as pending:
            return FirstDraft(status="waiting", reason=f"Save the reply as {pending}, then run this command again.")
        except NoDraftError as error:
            if self._operator:
                self._notes.append(f"{error} The run starts from kopt's own kernel.")
                result = await self.from_operator()
            else:
                result = FirstDraft(status="failed", reason=f"{error} Describe the task further, or try another model.")
        writer.delete_replies()
        return result.model_copy(update={"exchanges": tuple(writer.exchanges)})

    def _built_in_reference(self, operator: BuiltInOperator) -> Reference:
        path = self._task.reference_path
        return Reference(path=path, text=operator.reference, function=operator.name, author="kopt")

    def _optional_reference(self, operator: BuiltInOperator) -> Reference | None:
        if _has_torch():
            return self._built_in_reference(operator)
        self._notes.append(f"The kernel was not checked against a reference, and is itself the truth. {_NEEDS_TORCH}")
        return None

    def _is_trusted(self, reference: Reference) -> bool:
        return reference.author != "model" or self._task.trust_reference

    async def _check(self, draft: Drafted, reference: Reference | None) -> Drafted:
        checker, draft = self._checker, await self._checker.fitted(draft)
        if self._operator:
            await checker.require_every_shape(draft)
        if reference is None:
            return draft
        self._report(Progress(message=f"Checking {draft.kernel.name} against its reference"))
        if not self._is_trusted(reference):
            checker = replace(checker, executor=await self._devices(Settings(device="cpu")))
            try:
                await checker.require_confinement(draft)
            except UnconfinedError as gap:
                raise UnconfinedError(
                    f"The model's reference was not run, since this system cannot confine it: {gap}. Read it, and "
                    f"run this command again with --trust-reference, or give your own with --reference.\n\n"
                    f"{reference.text}"
                ) from None
        self._notes.append(await checker.audit(draft, reference))
        return draft

    def _result(self, draft: Drafted, author: Writers, reference: Reference | None) -> FirstDraft:
        if reference and self._is_trusted(reference):
            draft = draft.annotated([draft.naming(reference)])
        elif reference:
            # An annotation would run the model's Python on any later GPU job, where nothing confines it.
            draft = draft.commented([f"Checked against {Path(reference.path).name}, which a model wrote."])
            self._notes.append(
                "The reference ran only in the confined CPU runner; proposals are held to the draft in double "
                f"precision. Once you have read it, `// kopt: {draft.naming(reference)}` makes it their truth too."
            )
        return FirstDraft(
            status="done",
            text=draft.source.text,
            kernel=draft.kernel.name,
            line=draft.kernel.line,
            author=author,
            reference=reference,
            notes=tuple(self._notes),
        )
