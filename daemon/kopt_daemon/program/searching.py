"""Searches a program's kernels one after another, each on the text that the earlier edits left."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from kopt_daemon.core.errors import KoptError
from kopt_daemon.core.events import Event, Offered, Progress, Stepped, Tried
from kopt_daemon.core.program import Patch
from kopt_daemon.core.run import Offer, Run, RunOptions, Usage
from kopt_daemon.core.settings import Budget, Settings
from kopt_daemon.core.source import FileChange, Kernel, Source
from kopt_daemon.program.measuring import MeasuredProgram, ProgramJob, raise_if_fatal
from kopt_daemon.program.names import added_names, new_names, renamed
from kopt_daemon.program.proof import Edit, patch_of
from kopt_daemon.report.words import describe_event
from kopt_daemon.service.protocol import LoadRunRequest, OptimizeRequest, ResumeRequest, ReverifyRequest
from kopt_daemon.source.declarations.kernels import counterpart, find_kernels
from kopt_daemon.source.edits.diff import merge, rebase_offer
from kopt_daemon.source.launches.sites import with_users
from kopt_daemon.source.text.files import read_source

_LEAST_SECONDS = 20.0
"""What the tuner and the whole gate need."""
_GRACE_SECONDS = 60.0
"""A search looks at its budget only between trials."""


class KernelSearches:
    def __init__(
        self, job: ProgramJob, program: MeasuredProgram, options: RunOptions, earlier: Mapping[str, Sequence[str]]
    ) -> None:
        """`earlier` has the searches of an unfinished run, by their kernel's name, which overloads share."""
        self._job, self._program, self._options, self._earlier = job, program, options, earlier
        self.edits: dict[int, Edit] = {}
        """By their kernel's place in the report."""
        self.base = Patch()
        """What all those edits are made on."""
        self.runs: list[Run] = []
        self._said: set[Event] = set()

    @property
    def usage(self) -> Usage:
        return Usage.total(run.usage for run in self.runs)

    @property
    def patch(self) -> Patch:
        return self.base.followed_by(patch_of([each.offer for each in self.edits.values()]).changes)

    async def run(self, deadline: float, reserved: float = 0.0) -> None:
        """Each kernel gets the part of what is left that its share of the remaining GPU time is.

        `reserved` is the share that later searches claim.
        """
        program, places, errors = self._program, list(self._program.kernels), []
        for index, place in enumerate(places):
            shares = [program.report.kernels[each].share for each in places[index:]]
            budget = self.budget(shares[0] / (sum(shares) + reserved or 1), deadline - time.monotonic())
            if budget is None:
                program.update_kernel(place, reason="No time was left for it.")
                continue
            try:
                await self._search(place, budget)
            except KoptError as error:
                raise_if_fatal(error)
                errors.append((program.update_kernel(place, reason=str(error)).name, error))
        if errors and len(errors) == len(places):
            name, first = errors[0]
            first.args = (f"None of the program's kernels could be searched. {name}: {first}",)
            raise first

    def budget(self, part: float, seconds: float) -> Budget | None:
        whole, spent = self._job.settings.budget, self.usage
        own = {
            "seconds": min(max(part * seconds, _LEAST_SECONDS), seconds),
            "tokens": whole.tokens and max(int(part * (whole.tokens - spent.tokens)), 1),
            "cost": whole.cost and max(part * (whole.cost - (spent.cost or 0)), 1e-9),
        }
        return whole.model_copy(update=own) if seconds > 0 else None

    async def _search(self, place: int, budget: Budget) -> None:
        program = self._program
        # For this search, what earlier edits added has other names, so that a model's own cannot clash with them.
        earlier, project = self.patch.changes, program.kernels[place].project
        has_model = self._job.settings.llm.provider != "none"
        taken = await asyncio.to_thread(added_names, earlier, project) if has_model else set()
        hidden = new_names(taken, "Earlier", earlier)
        patch = Patch(changes=renamed(earlier, hidden))
        source, kernel = await asyncio.to_thread(as_patched, program.kernels[place], patch)
        settings = program.settings_for(kernel).model_copy(update={"budget": budget})
        self._job.say(f"Optimizing {kernel.name}, {program.report.kernels[place].share:.0%} of the GPU time")
        namesakes = sorted(
            (each.file, each.line, at) for at, each in program.sources.items() if each.name == kernel.name
        )
        searched = (source, kernel, settings, lambda at: program.update_kernel(place, run_id=at))
        if run := await self.search(*searched, namesake=[at for *_, at in namesakes].index(place)):
            self._note(place, kernel, run, patch, hidden)
        else:
            program.update_kernel(place, reason="Its first trial did not end within its part of the time.")

    async def search(
        self,
        source: Source,
        kernel: Kernel,
        settings: Settings,
        on_start: Callable[[str], object],
        task: str = "",
        namesake: int = 0,
    ) -> Run | None:
        """`on_start` gets the run's id, and a model the `task`. None if no trial ended within the budget."""
        job, latest = self._job, ""

        def report(event: Event) -> None:
            nonlocal latest
            if isinstance(event, Tried | Offered | Stepped) and event.run_id != latest:
                on_start(latest := event.run_id)
            if not (isinstance(event, Progress) and event.lasting):
                message, usage = f"{kernel.name}: {describe_event(event)}", getattr(event, "usage", None)
                job.report(Progress(message=message, usage=usage))
            elif event not in self._said:
                self._said.add(event)
                job.report(event)

        try:
            async with asyncio.timeout((settings.budget.seconds or 0) + _GRACE_SECONDS):
                request = await self._request(source, kernel, settings, task, namesake)
                run = await job.client.call(request, report, job.ask_model)
        except TimeoutError:
            if not latest:
                return None
            run = (await job.client.call(LoadRunRequest(run=latest, with_trials=False))).run
            run = run.model_copy(update={"reason": "Its part of the time was spent."})
        self.runs.append(run)
        return run

    async def _request(
        self, source: Source, kernel: Kernel, settings: Settings, task: str, namesake: int
    ) -> OptimizeRequest | ResumeRequest:
        job, hint = self._job, "\n\n".join(filter(None, (task, self._options.hint)))
        for run_id in self._earlier.get(kernel.qualified_name, ()):
            with suppress(KoptError):
                record = await job.client.call(LoadRunRequest(run=run_id))
                if record.versions[0].source(record.run.file) == source and record.run.line == kernel.line:
                    return ResumeRequest(run_id=run_id, settings=settings, api_key=job.api_key, hint=hint)
        return OptimizeRequest(
            source=source,
            settings=settings,
            kernel=kernel.name,
            line=kernel.line,
            api_key=job.api_key,
            run_options=self._options.model_copy(update={"in_program": True, "hint": hint, "namesake": namesake}),
        )

    def _note(self, place: int, kernel: Kernel, run: Run, patch: Patch, hidden: Mapping[str, str]) -> None:
        """`patch` is what the search began from, which has the `hidden` names."""
        program, offer = self._program, run.offer
        reason = " ".join((run.reason, *run.notes))
        program.update_kernel(place, run_id=run.run_id, verdict="same", reason=reason)
        if offer is None:
            return
        # A stored change holds no key, and the file may.
        changes = tuple(each.with_keys_of(text_in(each.path, patch)) for each in offer.changes)
        if hidden:
            apart = new_names(hidden.keys() & added_names(changes, kernel.project), "", (*self.patch.changes, *changes))
            changes = renamed(changes, apart | {temporary: name for name, temporary in hidden.items()})
        copy, edited = program.builds.original, (each.path for each in changes if each.before != each.after)
        if program.report.basis == "measured" and (path := next((at for at in edited if not copy.holds(at)), None)):
            program.update_kernel(place, reason=f"Its edit cannot be tried: {path} lies outside {copy.root}.")
            return
        before, after = (
            {each.qualified_name for each in find_kernels(Source(path=kernel.file, text=text), kernel.project)}
            for text in (changes[0].before, changes[0].after)
        )
        names = {kernel.qualified_name, kernel.name, *(after - before)}
        self.edits[place] = Edit(kernel, offer.model_copy(update={"changes": changes}), names)
        program.update_kernel(place, verdict=offer.outcome.verdict, speedup=offer.outcome.speedup, reason=offer.method)

    async def carry(self, edit: Edit, patch: Patch) -> Offer | None:
        """Where the patch has changed what the gate saw, the gate judges the edit again."""
        offer, kernel = edit.offer, edit.kernel
        if all(each.before == text_in(each.path, patch) for each in offer.changes):
            return offer
        if edit.remake:
            remade = await asyncio.to_thread(edit.remake, patch)
            return offer.model_copy(update={"changes": remade}) if remade else None
        if (changes := rebase_offer(offer, lambda path: text_in(path, patch), kernel.name)) is not None:
            return offer.model_copy(update={"changes": tuple(changes)})
        source, kernel = as_patched(kernel, patch)
        if (carried := merged(offer.changes, patch)) is None:
            return None
        home, *others = (Source(path=each.path, text=each.after) for each in carried)
        edited, settings = source.edited(home.text, others), self._program.settings_for(kernel)
        request = ReverifyRequest(
            source=source, candidate=edited, settings=settings, kernel=kernel.name, line=kernel.line
        )
        with suppress(KoptError):
            if not (await self._job.client.call(request)).rejected:
                return offer.model_copy(update={"changes": source.changes_to(edited)})
        return None


def text_in(path: str, patch: Patch) -> str:
    return patch.text_of(path) or read_source(path).text


def merged(changes: Sequence[FileChange], patch: Patch) -> tuple[FileChange, ...] | None:
    """The changes on top of the patch, unless both touch the same lines."""
    found = []
    for change in changes:
        if (after := merge(change.before, change.after, before := text_in(change.path, patch))) is None:
            return None
        found.append(FileChange(path=change.path, before=before, after=after))
    return tuple(found)


def as_patched(kernel: Kernel, patch: Patch) -> tuple[Source, Kernel]:
    """The kernel's file, with those that launch it."""
    saved = with_users(read_source(kernel.file), kernel)
    others = (Source(path=each.path, text=each.after) for each in patch.changes)
    source = saved.edited(patch.text_of(saved.path), others)
    return source, counterpart(kernel, source) or kernel
