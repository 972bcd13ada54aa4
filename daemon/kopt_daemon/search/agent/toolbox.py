"""Runs one conversation's tool calls. Versions are made, judged and offered only through the run's `Trials`."""

import asyncio
import difflib
import itertools
import math
import re
import time
from collections.abc import Sequence
from pathlib import PurePath
from textwrap import shorten
from typing import Any

from kopt_daemon.core.errors import InputError, KilledError, KoptError, Remedy
from kopt_daemon.core.events import Stepped
from kopt_daemon.core.plan import Tunable
from kopt_daemon.core.run import Problem, Version
from kopt_daemon.core.source import Source
from kopt_daemon.devices.concurrency import gather_or_cancel
from kopt_daemon.llm.messages import ToolCall, ToolResult
from kopt_daemon.llm.prompts import Proposal
from kopt_daemon.search.agent import tools
from kopt_daemon.search.agent.lookup import look_up
from kopt_daemon.search.agent.replacing import replaced
from kopt_daemon.search.agent.target import AgentTarget
from kopt_daemon.search.agent.tools import ToolCallError
from kopt_daemon.search.agent.versions import NamedVersions, ToolState, brief, for_model
from kopt_daemon.search.budget import RemainingBudget
from kopt_daemon.search.journal import gain, is_rejected
from kopt_daemon.search.lessons import Method, RunLessons, rank_methods
from kopt_daemon.search.trials import Origin

_COMPETITIVE = 0.6
"""Tuning seldom doubles a kernel's speed, so a version below this share of the best is neither profiled nor tuned."""
_MOST_COMBINATIONS = 64
_SWEEP_SECONDS = 60.0
_MOST_ROWS = 16
_LONGEST_REASON = 3000
_LONGEST_RESULT = 60_000
_CHOICES = re.compile(r"\s*([A-Za-z_]\w*)\s*=\s*(\d{1,9}(?:\s*,\s*\d{1,9})*)\s*", re.ASCII)
_FENCE = "`" * 9


class Toolbox:
    def __init__(
        self, target: AgentTarget, lessons: RunLessons, budget: RemainingBudget, named: NamedVersions, conversation: int
    ) -> None:
        self.target, self.lessons, self.named, self.conversation = target, lessons, named, conversation
        self._budget, self._trials, self._journal = budget, target.trials, target.trials.journal
        recipe = (tools.RecipeTool,) if target.recipes else ()
        every = (*tools.COMMON_TOOLS, *recipe, *target.inspections)
        self.tools = tuple(each for each in every if target.is_timed or each not in tools.TIMING_TOOLS)

    @property
    def state(self) -> ToolState:
        return self.named.states[self.conversation]

    def _remember(self, **fields: object) -> None:
        self.named.states[self.conversation] = self.state.model_copy(update=fields)

    def begin_round(self, number: int, start: Version, lead: str) -> None:
        versions = (*self.state.versions, start.number) if number > 1 else ()
        self._remember(round=number, lead=lead, versions=versions, earlier=len(versions), current=start.number)

    def report(self, tool: str | None, result: str) -> None:
        run, line = self._journal.run, shorten(result.partition("\n")[0], 200, placeholder="…")
        place: dict[str, Any] = {"run_id": run.run_id, "conversation": self.conversation, "round": self.state.round}
        self._journal.report(Stepped(tool=tool, result=line, best=run.speedup, **place))

    async def run(self, call: ToolCall, reasoning: str = "") -> ToolResult:
        """`reasoning` is the text that came with the call."""
        try:
            if not self.target.is_timed and call.name in (each.name for each in tools.TIMING_TOOLS):
                raise ToolCallError("No GPU is attached, so nothing can be timed. Choose by reasoning.")
            text, failed = await self._run(tools.read_call(call, self.tools), reasoning), False
        except ToolCallError as error:
            text, failed = str(error), True
        self.report(call.name[:40], text)
        if len(text) > _LONGEST_RESULT:
            text = f"{text[:_LONGEST_RESULT]}\n[Cut off at {_LONGEST_RESULT:,} characters.]"
        return ToolResult(call_id=call.id, name=call.name, text=text, is_error=failed)

    async def _run(self, tool: tools.Tool, reasoning: str) -> str:
        version = self.named.find(tool.version if isinstance(tool, tools.VersionTool) else "", self.conversation)
        match tool:
            case tools.ReadTool():
                return await self._read(version, tool.against)
            case tools.LookupTool():
                return await self._lookup(version, tool.words)
            case tools.EditTool():
                proposal = self._proposal(tool, reasoning)
                source = await self._candidate(version, tool.replace, proposal.code)
                async with self._trials.tuning_slots:
                    return await self._assess(await self._add(source, version, proposal))
        async with self._trials.tuning_slots:
            return await self._run_on_device(tool, version)

    async def _run_on_device(self, tool: tools.Tool, version: Version) -> str:
        if isinstance(tool, tools.SweepTool | tools.SubmitTool | tools.ProfileTool | tools.TimeTool):
            await self._require_verified(version)
        match tool:
            case tools.SweepTool():
                return await self._sweep(version, _choices(tool.constants))
            case tools.RecipeTool():
                return await self._recipe(tool)
            case tools.SubmitTool():
                return await self._submit(version, tool.notes)
            case tools.ProfileTool():
                return await self._analysis(version, profile=True)
        try:
            return await self.target.inspections[type(tool)](tool, version)
        except KilledError:
            raise
        except KoptError as error:
            fix = " Give smaller `shapes`." * (error.remedy is Remedy.SHAPES)
            raise ToolCallError(for_model(Problem.of(error).cause) + fix) from None

    async def propose(self, proposal: Proposal) -> str:
        """Edits and submits at once, for a reply that is just code. A `ToolCallError` says what to repair."""
        base = self.named.find("", self.conversation)
        while is_rejected(base):  # Such a reply is whole, and must not inherit the fault.
            base = self._journal.versions[base.parent or 0]
        source = await self._candidate(base, (), proposal.code)
        async with self._trials.tuning_slots:
            return await self._submit(await self._add(source, base, proposal), proposal.reasoning)

    async def submit_best(self, notes: str = "") -> str | None:
        """For a round that ends with no submission. None if it made no version that passed."""
        made = [self._journal.versions[number] for number in self.state.versions[self.state.earlier :]]
        if not (passed := [each for each in reversed(made) if not is_rejected(each)]):
            return None
        try:
            async with self._trials.tuning_slots:
                result = await self._submit(max(passed, key=gain), notes)
        except ToolCallError as error:
            result = str(error)
        self.report(tools.SubmitTool.name, result)
        return result

    def _proposal(self, tool: tools.EditTool, reasoning: str) -> Proposal:
        if not (tool.code.strip() or tool.replace):
            raise ToolCallError("Nothing was changed: give `code` or `replace`.")
        fenced = tool.code if tool.code.lstrip().startswith("```") else f"{_FENCE}\n{tool.code.rstrip()}\n{_FENCE}"
        parsed = self.target.parse(fenced) if tool.code.strip() else Proposal(code="", method="", reasoning="")
        if isinstance(parsed, str):
            raise ToolCallError(f"Nothing was changed. {parsed}")
        return parsed.model_copy(update={"method": " ".join(tool.summary.split())[:100], "reasoning": reasoning})

    async def _candidate(self, base: Version, substitutions: Sequence[tools.Substitution], code: str) -> Source:
        """It is built here, while another conversation may have the device."""
        source = self._trials.source_of(base)
        if substitutions:
            source = replaced(source, await self.target.view(source), substitutions)
        try:
            source = await self.target.edited(base, source, code)
        except InputError as error:
            raise ToolCallError(f"Nothing was changed. {error}") from None
        await self._trials.build(source)
        return source

    async def _add(self, source: Source, base: Version, proposal: Proposal) -> Version:
        method = ": ".join(filter(None, (self.state.lead, proposal.method)))
        version = await self._trials.verify(source, self._origin(base, method, proposal.reasoning))
        self._keep(version, {each.name: each.values for each in proposal.tunables})
        return version

    def _origin(self, base: Version, method: str, reasoning: str) -> Origin:
        return Origin("model", method, base.number, self.state.round, reasoning, conversation=self.conversation)

    def _keep(self, version: Version, tunables: dict[str, tuple[str, ...]]) -> None:
        versions, tunables = (*self.state.versions, version.number), self.state.tunables | tunables
        self._remember(versions=versions, current=version.number, tunables=tunables)

    async def _assess(self, version: Version) -> str:
        """Offers a new version if it is a measured gain, and says all that the next edit needs."""
        if gain(version):
            version = await self._trials.confirm(version)
        await self._require_verified(version)
        return f"{self._verdict(version)}\n{await self._analysis(version, self._is_competitive(version))}"

    def _is_competitive(self, version: Version) -> bool:
        return gain(version) >= _COMPETITIVE * self._journal.speedup

    def _verdict(self, version: Version) -> str:
        if not version.number or not version.outcome:
            return "This is the original's own code."
        reason = for_model(version.outcome.reason)
        text = f"{self.named.name(version, self.conversation)} is {version.outcome.verdict}: {reason}"
        if self._journal.is_offered(version):
            return f"{text} It passed the whole check, and is now `best`."
        return f"{text} `best` has {self._journal.speedup:.2f}x." if self._journal.run.speedup else text

    async def _require_verified(self, version: Version) -> None:
        """Raises with the gate's reason and the lines that it cites, since a model never sees line numbers."""
        if not (version.outcome and version.outcome.rejected):
            return
        outcome = version.outcome
        of_original = outcome.coverage and any(each.of_original for each in outcome.coverage.missed)
        source = self._trials.source if of_original else self._trials.source_of(version)
        more = (each.detail for each in outcome.checks if each.status == "failed" and each.detail not in outcome.reason)
        reason = for_model("\n".join((outcome.reason, *more)))[:_LONGEST_REASON]
        visible, lines = (await self.target.view(source)).lines[source.path], source.text.split("\n")
        file = re.escape(PurePath(self._trials.changes(version)[0].path).name)
        cited = dict.fromkeys(int(number) for number in re.findall(rf"{file}[:(](\d{{1,9}})", reason))
        quoted = "".join(f"\nLine {n} is: {lines[n - 1].strip()}" for n in cited if n in visible and n <= len(lines))
        name = self.named.name(version, self.conversation)
        raise ToolCallError(f"{name} is {version.outcome.verdict}: {reason}{quoted}")

    async def _analysis(self, version: Version, profile: bool) -> str:
        analysis = await self.target.analyze(await self.target.diagnose(version.number, profile))
        return analysis.text if analysis else "It no longer builds: one of the project's headers has changed."

    async def _sweep(self, base: Version, choices: dict[str, tuple[str, ...]]) -> str:
        try:
            set_constants = await self.target.setter_for(base, choices)
        except InputError as error:
            raise ToolCallError(str(error)) from None
        every = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
        origin = self._origin(base, base.method if base.number else self.state.lead, base.reasoning)
        deadline = time.monotonic() + min(self._budget.seconds(), _SWEEP_SECONDS)
        screenings = (self._trials.screen(set_constants(each), origin.varied(each), deadline) for each in every)
        found = await gather_or_cancel(screenings)
        rows = sorted(zip(every, found, strict=True), key=lambda row: -gain(row[1]) if row[1] else 1)
        best = max([base, *filter(None, found)], key=gain)
        if best.outcome and best.outcome.screening:
            best = await self._trials.verify(self._trials.source_of(best), origin.varied(best.parameters))
        self._keep(best, choices)
        shown = rows if len(rows) <= _MOST_ROWS else [*rows[: _MOST_ROWS - 4], *rows[-4:]]
        table = "\n".join([f"{len(shown)} of {len(rows)} combinations, at a first look:", *map(_row, shown)])
        try:
            return f"{await self._assess(best)}\n{table}"
        except ToolCallError as error:
            raise ToolCallError(f"{error}\n{table}") from None

    async def _recipe(self, tool: tools.RecipeTool) -> str:
        assert self.target.recipes
        given, original = {each.name: each.value.strip() for each in tool.parameters}, self._journal.versions[0]
        try:
            edits = await asyncio.to_thread(self.target.recipes.edits, tool.recipe.strip(), given)
        except InputError as error:
            raise ToolCallError(f"Nothing was changed. {error}") from None
        made = {each.source: self._origin(original, each.method, each.reasoning) for each in edits}
        speeds = dict.fromkeys(made, 0.0)
        if self.target.is_timed and len(made) > 1:
            found = await gather_or_cancel(itertools.starmap(self._trials.screen, made.items()))
            speeds = {source: gain(each) if each else 0.0 for source, each in zip(made, found, strict=True)}
        best = max(speeds, key=speeds.__getitem__)
        version = await self._trials.verify(best, made[best])
        self._keep(version, {})
        return await self._assess(version)

    async def _submit(self, version: Version, notes: str) -> str:
        await self._require_verified(version)
        journal, state, variants = self._journal, self.state, [version]
        self._remember(notes=notes.strip()[:_LONGEST_REASON])
        is_new = version.author == "model" and version.number in state.versions[state.earlier :]
        if is_new and self._is_competitive(version):
            tunables = [Tunable(name=name, values=values) for name, values in state.tunables.items()]
            origin = self._origin(version, version.method, notes)
            variants = await self.target.polish(version, tunables, origin, self._budget.seconds())
        await self._trials.offer_best(variants, base=version)
        version = journal.versions[version.number]
        await self._require_verified(version)
        if is_new and notes.strip() and journal.run.offer and journal.is_offered(version):
            await journal.update(offer=journal.run.offer.model_copy(update={"reasoning": notes.strip()}))
        tuned = max(
            (journal.versions[each.number] for each in variants), key=lambda v: (journal.is_offered(v), gain(v))
        )
        polished = f"\nThe tuner made of it: {brief(tuned)}" if tuned.number != version.number else ""
        return self._verdict(version) + polished

    async def _read(self, version: Version, against: str) -> str:
        name, text = self.named.name(version, self.conversation), await self.code(version)
        if not against.strip():
            return f"The code of {name}:\n{text}"
        other = self.named.find(against, self.conversation)
        diff = list(difflib.unified_diff((await self.code(other)).split("\n"), text.split("\n"), lineterm=""))[2:]
        return "\n".join([f"From {self.named.name(other, self.conversation)} to {name}:", *(diff or ["no change"])])

    async def code(self, version: Version) -> str:
        return (await self.target.view(self._trials.source_of(version))).text

    async def _lookup(self, version: Version, words: str) -> str:
        methods = self.target.methods if words.strip() else await self.methods_for(version)
        return await asyncio.to_thread(look_up, words, methods, self.target.recipes, self.lessons)

    async def methods_for(self, version: Version) -> list[Method]:
        """Those that apply, the most promising first."""
        if not (analysis := await self.target.analyze(version)):
            return []
        traits, bound = {*self.lessons.traits, *analysis.traits}, version.diagnosis.bound if version.diagnosis else None
        return rank_methods(self.target.methods, traits, analysis.arch, bound, analysis.findings, self.lessons.recalled)


def _choices(text: str) -> dict[str, tuple[str, ...]]:
    matches = [_CHOICES.fullmatch(part) for part in re.split(r"[;\n]", text) if part.strip()]
    if not matches or not all(matches):
        raise ToolCallError("`constants` is not understood. Give names and whole numbers: TILE=32,64; STAGES=2,3")
    choices = {m[1]: tuple(dict.fromkeys(str(int(value)) for value in m[2].split(","))) for m in matches if m}
    if (count := math.prod(map(len, choices.values()))) > _MOST_COMBINATIONS:
        raise ToolCallError(f"That is {count:,} combinations, and a sweep takes {_MOST_COMBINATIONS}. List fewer.")
    return choices


def _row(row: tuple[dict[str, str], Version | None]) -> str:
    values, version = " ".join(f"{name}={value}" for name, value in row[0].items()), row[1]
    if version is None:
        return f"{values}: not run, since it does not fit the device or the time was up"
    if version.outcome and not gain(version):
        return f"{values}: {version.outcome.verdict}: {' '.join(for_model(version.outcome.reason).split())[:160]}"
    return f"{values}: {gain(version):.2f}x"
