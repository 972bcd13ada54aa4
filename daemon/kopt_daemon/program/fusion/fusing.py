"""Tries each fusion and removal that a program's rows allow, and hands those that pass the gate to its proof."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from kopt_daemon.core.errors import KoptError
from kopt_daemon.core.outcome import Outcome
from kopt_daemon.core.program import Fusion, Patch, ProgramKernel
from kopt_daemon.core.run import Offer
from kopt_daemon.core.settings import Settings
from kopt_daemon.core.source import FileChange, Kernel, Source
from kopt_daemon.program.builds import wait_for
from kopt_daemon.program.fusion.finishing import finished, with_names_apart
from kopt_daemon.program.fusion.neighbours import HostStep, Row, find_rows
from kopt_daemon.program.fusion.plain import overwrites_memset, plain_fusion
from kopt_daemon.program.fusion.stand_in import StandIn, UnfusableError, edited_files
from kopt_daemon.program.measuring import MeasuredProgram, ProgramJob, raise_if_fatal
from kopt_daemon.program.proof import Edit, Proven
from kopt_daemon.program.searching import KernelSearches, as_patched, merged, text_in
from kopt_daemon.report.words import format_change
from kopt_daemon.service.protocol import ReverifyRequest
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.text.lines import removal
from kopt_daemon.source.text.tokens import line_of

_MOST_STEPS, _MOST_FUSIONS = 6, 4
_LEAST_SHARE = 0.05
"""Of the GPU time, for a row's kernels together."""
_OUTSIDE = {"memset": "memsets", "copy": "device copies"}


class Fusions:
    """Only with a build command, since a capture of each stand-in takes a build, and only the proof sees host code."""

    def __init__(self, job: ProgramJob, program: MeasuredProgram, searches: KernelSearches) -> None:
        self._job, self._program, self._searches = job, program, searches
        self._is_on = bool(job.commands.build) and not job.only
        self._places = {kernel.qualified_name: place for place, kernel in program.sources.items()}
        self._chosen: list[tuple[StandIn, str | None]] = []
        """Each with its plain fusion, if it has one."""
        self._entries: dict[Edit, list[int]] = {}
        """The places in the report's `fusions` that each edit stands for."""
        self._fused: dict[Edit, list[int]] = {}
        """Those of the kernels that it fuses."""
        self._last: list[Edit] = []

    def _row_of(self, kernel: Kernel) -> ProgramKernel:
        return self._program.report.kernels[self._places[kernel.qualified_name]]

    def _share(self, row: Row) -> float:
        return sum(self._row_of(each).share for each in row.kernels if each.qualified_name in self._places)

    def _rows(self, patch: Patch) -> list[Row]:
        """In the files that launch a hot kernel, as the patch leaves them."""
        program, rows = self._program, list[Row]()
        patched = {place: as_patched(kernel, patch) for place, kernel in program.kernels.items() if self._is_on}
        paths = sorted({view.path for source, _ in patched.values() for view in source.views()})
        homes = {each.file: each.project for each in program.sources.values() if paths}
        kernels = [
            each
            for path, project in homes.items()
            for each in find_kernels(Source(path=path, text=text_in(path, patch)), project)
        ]
        for path in (each for each in paths if program.builds.original.holds(each)):
            others = tuple(Source(path=each.path, text=each.after) for each in patch.changes if each.path != path)
            source, project = Source(path=path, text=text_in(path, patch), others=others), self._job.settings.project
            with suppress(KoptError):  # The search of its kernels reports a file that cannot be read.
                rows += find_rows(source, kernels, program.builds.with_flags(project, path))
        return rows

    def _groups(self, patch: Patch) -> list[list[Row]]:
        """Rows of one form, such as a warm-up and its loop, or two fields' updates. The hottest come first."""
        groups = defaultdict(list)
        for row in self._rows(patch):
            groups[row.unit.source.path, row.form].append(row)
        return sorted(groups.values(), key=lambda rows: -self._share(rows[0]))

    def _stand_in(self, rows: Sequence[Row], first: int, last: int) -> StandIn | None:
        """For those steps of work, if their kernels all ran and are worth it."""
        parts = [row.between(row.work[first], row.work[last]) for row in rows]
        kernels = parts[0].kernels
        if self._share(parts[0]) < _LEAST_SHARE or any(each.qualified_name not in self._places for each in kernels):
            return None
        with suppress(UnfusableError):
            stand_in = StandIn(parts, max(kernels, key=lambda each: self._row_of(each).share))
            return stand_in if all(map(self._program.builds.original.holds, stand_in.texts)) else None
        return None

    def _note(self, kind: str, name: str, row: Row, step: HostStep | None = None) -> int:
        source, tried = row.unit.source, self._program.report.fusions
        place = {"file": source.path, "line": line_of(source.text, (step or row.steps[0]).start)}
        self._program.update(fusions=(*tried, Fusion.model_validate({"kind": kind, "name": name, **place})))
        return len(tried)

    async def _capture(self, stand_ins: Sequence[StandIn], entries: Sequence[int]) -> dict[str, int]:
        """How often each row ran. Those that cannot be captured or never ran get their reason."""
        self._job.say("Capturing neighbouring launches")
        texts = {path: text for each in stand_ins for path, text in each.texts.items()}
        watching = edited_files(texts, [edit for each in stand_ins for edit in each.watching()])
        steps = {each.qualified_name: [step.kernel.removesuffix("<>") for step in each.steps] for each in stand_ins}
        try:
            counts = await self._program.builds.capture_patched(self._searches.base.followed_by(watching), steps)
            why = "The program never ran them."
        except KoptError as error:
            counts, why = {}, f"They could not be captured together. {error}"
        for stand_in, entry in zip(stand_ins, entries, strict=True):
            if not counts.get(stand_in.qualified_name):
                self._program.update_fusion(entry, reason=why)
        return counts

    def _settings(self, stand_in: StandIn, kernel: Kernel) -> Settings:
        settings = self._program.settings_for(kernel)
        project = settings.project.model_copy(update={"sequence": stand_in.sequence})
        return settings.model_copy(update={"project": project})

    async def _judge(self, stand_in: StandIn, definition: str, deadline: float) -> Outcome:
        """A definition of the stand-in against the steps that it stands for."""
        self._job.say(f"Verifying {stand_in.name}")
        (source, kernel), (candidate, _) = stand_in.source(stand_in.definition()), stand_in.source(definition)
        settings = self._settings(stand_in, kernel)
        request = ReverifyRequest(source=source, candidate=candidate, settings=settings, kernel=kernel.name)
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                return await self._job.client.call(request)
        except TimeoutError:
            return Outcome(verdict="unverified", reason="No time was left to verify it.")
        except KoptError as error:
            raise_if_fatal(error)
            return Outcome(verdict="unverified", reason=str(error))

    def _edit(self, row: Row, changes: Sequence[FileChange], names: Collection[str], **offered: object) -> Edit:
        kernel, outcome = row.kernels[0], Outcome(verdict="correct", reason="")
        fields = {"version": 1, "author": "tuner", "method": "", "reasoning": "", "outcome": outcome, **offered}
        offer = Offer.model_validate(
            {**fields, "changes": changes, "project": self._program.settings_for(kernel).project}
        )
        return Edit(kernel, offer, names, remake=partial(merged, offer.changes))

    def _removing(self, steps: Iterable[tuple[Row, HostStep]]) -> tuple[FileChange, ...]:
        sources = [(row.unit.source, step) for row, step in steps]
        edits = [(source.path, removal(source.text, step.start, step.end)) for source, step in sources]
        return edited_files({source.path: source.text for source, _ in sources}, edits)

    async def remove_memsets(self, deadline: float) -> None:
        """Ahead of the searches, whose edits might else come to rely on one."""
        groups = await asyncio.to_thread(self._groups, Patch())
        pairs = ((rows, at) for rows in groups for at, step in enumerate(rows[0].work[:-1]) if step.kind == "memset")
        found = (self._stand_in(rows, at, at + 1) for rows, at in pairs)
        if not (stand_ins := list({each.name: each for each in found if each and overwrites_memset(each)}.values())):
            return
        entries = [self._note("memset", f"memset of {each.work[0].arguments[0]}", each.row) for each in stand_ins]
        counts, needless = await self._capture(stand_ins, entries), {}
        for stand_in, entry in zip(stand_ins, entries, strict=True):
            if counts.get(stand_in.qualified_name):
                if (outcome := await self._judge(stand_in, stand_in.definition(without=0), deadline)).rejected:
                    self._program.update_fusion(entry, reason=f"It is not shown to be needless. {outcome.reason}")
                else:
                    needless[entry] = stand_in
        if rows := [row for each in needless.values() for row in each.rows]:
            edit = self._edit(rows[0], self._removing((row, row.steps[0]) for row in rows), {"memsets"})
            self._entries[edit], self._searches.base = list(needless), Patch().followed_by(edit.offer.changes)

    async def choose(self) -> float:
        """The share of the GPU time in the rows that `fuse` will try. No kernel is in two."""
        taken: set[Kernel] = set()

        def options(rows: list[Row]) -> Iterator[StandIn]:
            """The longest first."""
            count = len(rows[0].work)
            for length in range(min(count, _MOST_STEPS), 1, -1):
                for first in range(count - length + 1):
                    if (each := self._stand_in(rows, first, first + length - 1)) and taken.isdisjoint(each.kernels):
                        yield each

        def take(rows: list[Row], definition: Callable[[StandIn], str | None], is_needed: bool) -> None:
            for stand_in in options(rows):
                if len(self._chosen) < _MOST_FUSIONS and ((plain := definition(stand_in)) or not is_needed):
                    self._chosen.append((stand_in, plain))
                    taken.update(stand_in.kernels)

        for rows in await asyncio.to_thread(self._groups, self._searches.base):
            take(rows, plain_fusion, is_needed=True)
            if self._job.settings.llm.provider != "none":
                take(rows, lambda _: None, is_needed=False)
        return sum(self._share(each.row) for each, _ in self._chosen)

    async def fuse(self, deadline: float) -> None:
        if not (stand_ins := [each for each, _ in self._chosen]):
            return
        entries = [self._note("fusion", each.name, each.row) for each in stand_ins]
        counts = await self._capture(stand_ins, entries)
        for index, ((stand_in, plain), entry) in enumerate(zip(self._chosen, entries, strict=True)):
            shares = [self._share(each.row) for each in stand_ins[index:]]
            try:
                if count := counts.get(stand_in.qualified_name):
                    await self._fuse(stand_in, plain, entry, count, shares[0] / sum(shares), deadline)
            except KoptError as error:
                raise_if_fatal(error)
                self._program.update_fusion(entry, reason=str(error))

    async def _fuse(
        self, stand_in: StandIn, plain: str | None, entry: int, count: int, part: float, deadline: float
    ) -> None:
        """A plain fusion is verified, and then searched as any kernel. Any other is the model's to find."""
        note, speedups = partial(self._program.update_fusion, entry), []
        source, kernel = stand_in.source(plain or stand_in.definition())
        settings, task = self._program.settings_for(kernel), ""
        if plain is None:
            settings, task = self._settings(stand_in, kernel), stand_in.task()
        elif (outcome := await self._judge(stand_in, plain, deadline)).rejected:
            note(reason=f"It is {outcome.verdict}. {outcome.reason}")
            return
        else:
            speedups.append(outcome.speedup)
        budget = self._searches.budget(part, deadline - time.monotonic())
        searched = (source, kernel, settings.model_copy(update={"budget": budget}), lambda at: note(run_id=at), task)
        run = await self._searches.search(*searched) if budget else None
        if offer := run.offer if run else None:
            texts = {each.path: each.text for each in source.views()}
            edited = (each.with_keys_of(texts[each.path]) for each in offer.changes if each.path in texts)
            home, *others = (Source(path=each.path, text=each.after) for each in edited)
            source, speedups = source.edited(home.text, others), [*speedups, offer.outcome.speedup]
        elif plain is None:
            note(reason=run.reason if run else "No time was left for it.")
            return
        places = [self._places[each.qualified_name] for each in stand_in.kernels]
        rivals = {place: edit for place in places if (edit := self._searches.edits.get(place))}
        if why := self._why_not(stand_in, count, speedups, rivals):
            note(reason=why)
            return
        source = await asyncio.to_thread(finished, stand_in, source, kernel)
        kept = (each for each in (*self._searches.edits.values(), *self._fused) if each not in rivals.values())
        source = with_names_apart(stand_in, source, [change for each in kept for change in each.offer.changes])
        after = {each.path: each.text for each in source.views()}
        changes = tuple(FileChange(path=path, before=text, after=after[path]) for path, text in stand_in.texts.items())
        old = {
            each.qualified_name
            for each in find_kernels(Source(path=source.path, text=changes[0].before), kernel.project)
        }
        names = {each.qualified_name for each in find_kernels(source, kernel.project)} - old
        names |= {name for each in stand_in.kernels for name in (each.name, each.qualified_name)}
        names |= {_OUTSIDE[each.kind] for each in stand_in.steps if each.kind in _OUTSIDE}
        method = "; ".join(filter(None, ("each thread does all steps" if plain else "", offer.method if offer else "")))
        edit = self._edit(stand_in.row, changes, names, author=offer.author if offer else "tuner", method=method)
        edit = replace(edit, replaces=tuple(rivals.values()))
        self._entries[edit], self._fused[edit] = [entry], places
        note(reason=method)

    def _why_not(self, stand_in: StandIn, count: int, speedups: Sequence[float | None], rivals: Collection[int]) -> str:
        """A fusion takes the place of its kernels' own edits, so it must promise more than they do."""
        if None in speedups:
            return ""  # The CPU device does not time.
        speedup, rows = math.prod(filter(None, speedups)), self._program.report.kernels
        if speedup <= 1 + self._job.settings.epsilon:
            return f"It gains nothing ({format_change(speedup)})."
        steps = (self._row_of(each.kernel) for each in stand_in.work if each.kernel)
        won = count * sum(each.total_us / (each.launches or 1) for each in steps) * (1 - 1 / speedup)
        theirs = sum(rows[at].total_us * (1 - 1 / (rows[at].speedup or 1)) for at in rivals)
        return f"Its kernels gain more one by one than fused ({format_change(speedup)})." if theirs > won else ""

    def _synchronizes(self, patch: Patch) -> list[tuple[Row, HostStep]]:
        return [(row, step) for row in self._rows(patch) for step in row.steps if step.kind == "synchronize"]

    async def remove_synchronizes(self) -> None:
        """They are found again in whatever text the other edits leave. No buffer changes, so no gate is needed."""
        if not (found := await asyncio.to_thread(self._synchronizes, Patch())):
            return
        kernels = {kernel.qualified_name for row, _ in found for kernel in row.kernels}
        kernels.update(*(edit.names for edit in self._fused if not kernels.isdisjoint(edit.names)))
        edit = self._edit(found[0][0], self._removing(found), set(map(wait_for, kernels)))
        self._last = [replace(edit, remake=lambda patch: self._removing(self._synchronizes(patch)))]
        self._entries[self._last[0]] = [self._note("synchronize", "needless synchronizes", *found[0])]

    def around(self, edits: Sequence[Edit]) -> list[Edit]:
        """The kernels' own edits among these, in the order in which they apply."""
        return [*(each for each in self._entries if each not in self._last), *edits, *self._last]

    def settle(self, proven: Proven) -> None:
        program = self._program
        for edit, entries in self._entries.items():
            gain = proven.gains.get(edit)
            speedup = gain if gain and math.isfinite(gain) else None
            for entry in entries:
                if gain:
                    program.update_fusion(entry, verdict="faster", speedup=speedup)
                elif edit in self._last and any(each in proven.gains for each in self._fused):
                    program.update_fusion(entry, reason="A fusion took their place, or what is left gains nothing.")
                else:
                    program.update_fusion(entry, reason=proven.dropped[edit])
            for place in self._fused.get(edit, ()) if gain else ():
                fused = program.report.fusions[entries[0]]
                reason = f"Fused into {fused.name}."
                program.update_kernel(place, verdict="faster", speedup=speedup, reason=reason, run_id=fused.run_id)
