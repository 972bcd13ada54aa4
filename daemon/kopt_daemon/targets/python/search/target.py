"""A KernelBench problem, a GPU MODE task or a submission to one as the target of a search.

The tuner's only knobs here are the integer constants at the top level of the file.
"""

import ast
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from importlib import metadata
from pathlib import Path

from kopt_daemon.core.base import digest
from kopt_daemon.core.choices import KEY_SETTINGS
from kopt_daemon.core.errors import InputError, KilledError, KoptError, UnavailableError
from kopt_daemon.core.events import Progress
from kopt_daemon.core.outcome import Check, Outcome
from kopt_daemon.core.plan import Tunable
from kopt_daemon.core.python import Breakdown, PythonEntry, PythonTarget
from kopt_daemon.core.records import RunRecord
from kopt_daemon.core.run import Run, RunOptions, Version
from kopt_daemon.core.source import FileChange, Project, Source
from kopt_daemon.devices.executor import Executor
from kopt_daemon.diagnosis.text import describe_breakdown
from kopt_daemon.llm.prompts import Proposal, parse_python_reply
from kopt_daemon.search.agent.target import Analysis, CodeView, Inspections
from kopt_daemon.search.driver import OpenTarget, SearchDriver
from kopt_daemon.search.journal import Journal, gain
from kopt_daemon.search.lessons import RunLessons, catalogue, origin_of
from kopt_daemon.search.strategies.tuner import descend_constants
from kopt_daemon.search.trials import Origin, Trials
from kopt_daemon.source.embedded.evaluation import Scopes, parse
from kopt_daemon.source.text.lines import with_line_ends_of

_PATTERNS = {
    "matmul": r"\b(?:matmul|[ab]?mm|addmm|baddbmm|einsum|Linear|linear|dot|gemm)\s*\(|[\w)\]] ?@ ?[\w(]",
    "convolution": r"(?i)\bconv_?(?:transpose)?\dd\b",
    "normalization": r"(?i)(?:batch|layer|group|instance|rms)_?norm|\bnorm\s*\(|\bnormalize\s*\(",
    "row-reduction": r"\b(?:sum|mean|var|std|prod|a?m(?:ax|in)|argm(?:ax|in)|logsumexp)\s*\(|_loss\b|Loss\b",
    "softmax": r"(?i)softmax",
    "pooling": r"(?i)pool\dd",
    "scan": r"\bcum(?:sum|prod|max|min)\b",
    "attention": r"(?i)attention",
    "activation": r"(?i)relu|[gs]?elu\b|silu|swish|mish|sigmoid|tanh|softplus|clamp",
    "indexing": r"(?i)embedding|\b(?:gather|scatter\w*|index_\w+|bincount|histc|sort|topk)\s*\(",
    "narrow-floats": r"float16|float8|\.half\(",
    "own-kernels": r"\btriton\.jit\b|\bload_inline\b|\btilelang\b",
}
TRAITS = frozenset(_PATTERNS)
METHODS = catalogue(Path(__file__).with_name("methods.toml"))
_TUNER_SECONDS = 60.0
_POLISH_SECONDS = 30.0
_WHOLE_CALL = 0.95
"""A kernel at its limit ends the search only if it takes this share of the call: else fusing may still pay."""


def find_traits(code: str) -> tuple[str, ...]:
    """What the code computes. None of these is a CUDA kernel's trait, so neither is shown the other's lessons."""
    bare = re.sub(r"#[^\n]*|(?m:^\s*\"\"\"[\s\S]*?\"\"\")", "", code)
    return ("python", *(trait for trait, pattern in _PATTERNS.items() if re.search(pattern, bare)))


async def optimize(target: PythonTarget, driver: SearchDriver, options: RunOptions) -> Run:
    file = target.submission.source.path if target.submission else target.problem.path
    fields = {"file": file, "kernel": target.problem.name, "python": target, "suite": options.suite}
    open_target = partial(PythonSearchTarget, target, driver.executor)
    return await driver.start(open_target, target.original, target.key, (), options, **fields)


def reopen(record: RunRecord, driver: SearchDriver, unconfined: bool) -> tuple[OpenTarget, RunRecord]:
    """Consent to run without isolation is never taken from the store."""
    stored = record.run.python
    assert stored, "only a Python run is resumed here"
    target = stored.model_copy(update={"options": stored.options.model_copy(update={"unconfined": unconfined})})
    return partial(PythonSearchTarget, target, driver.executor), record


class PythonSearchTarget:
    language = "python"
    methods = METHODS
    recipes = None
    sweep = None
    is_timed = True

    def __init__(self, target: PythonTarget, executor: Executor, journal: Journal) -> None:
        self._target, self._journal = target, journal
        self.trials = PythonTrials(target, executor, journal)
        self.inspections: Inspections = {}
        self._breakdowns: dict[int, Breakdown | None] = {}

    async def identify(self) -> tuple[str, tuple[str, ...]]:
        return self._target.key, find_traits(f"{self._target.problem.reference.text}\n{self._target.original.text}")

    async def diagnose(self, number: int, profile: bool = True) -> Version:
        journal = self._journal
        elsewhere = self._target.gpu and not (number and journal.run.device.is_gpu)
        if profile and not elsewhere and number not in self._breakdowns:
            breakdown = self._breakdowns[number] = await self._profile(journal.versions[number])
            if breakdown and breakdown.kernels and (diagnosis := breakdown.kernels[0].diagnosis):
                alone = breakdown.kernels[0].total_us >= _WHOLE_CALL * breakdown.timing.median_us
                findings = tuple(each for each in diagnosis.findings if alone or each.code != "at-limit")
                diagnosis = diagnosis.model_copy(update={"findings": findings})
                await journal.set_diagnosis(number, diagnosis)
        return journal.versions[number]

    async def _profile(self, version: Version) -> Breakdown | None:
        """Counters are worth their seconds only for code that has kernels of its own to improve."""
        target = self._target
        entry = target.entry(version.text) if version.number else target.submission
        self._journal.report(Progress(message=f"Profiling v{version.number}"))
        try:
            return await self.trials.executor.profile_python(target.problem, entry, target.options, entry is not None)
        except KoptError as error:
            await self.trials.check_original()
            await self._journal.note(f"The model saw no profile: {error}")
            return None

    def task_values(self) -> dict[str, object]:
        packages = _installed(("torch", "triton", "tilelang"))
        return {
            "target": self._target,
            "problem": self._target.problem,
            "device": self._journal.run.device,
            "packages": packages,
        }

    async def view(self, source: Source) -> CodeView:
        every_line = frozenset(range(1, source.text.count("\n") + 2))
        return CodeView(f"```python\n{source.text.strip()}\n```", {source.path: every_line})

    async def analyze(self, version: Version) -> Analysis:
        breakdown = self._breakdowns.get(version.number)
        text = describe_breakdown(breakdown, version.text).strip() if breakdown else "It has not been profiled."
        findings = version.diagnosis.findings if version.diagnosis else ()
        return Analysis(text, find_traits(version.text), self._journal.run.device.arch, findings)

    def parse(self, reply: str) -> Proposal | str:
        return parse_python_reply(reply, self._target.entry_name)

    async def edited(self, base: Version, replaced: Source, code: str) -> Source:
        """`code` is a whole file, whichever version it started from."""
        submission = self._target.submission
        if not code:
            return replaced
        return self.trials.source.edited(with_line_ends_of(submission.source.text, code) if submission else code)

    async def setter_for(self, version: Version, names: Collection[str]) -> Callable[[dict[str, str]], Source]:
        if missing := [name for name in names if name not in _constants(version.text)]:
            raise InputError(f"`{missing[0]}` is not set to an integer at the top level of that version.")

        def with_values(values: dict[str, str]) -> Source:
            text = reduce(lambda text, name: set_constant(text, name, int(values[name])), values, version.text)
            return self.trials.source.edited(text)

        return with_values

    async def polish(self, base: Version, tunables: Sequence[Tunable], origin: Origin, seconds: float) -> list[Version]:
        """What a sweep has just covered is not tried again, since each trial takes seconds."""
        choices = find_choices(base.text, discover=False)
        choices = {name: values for name, values in choices.items() if all(each.name != name for each in tunables)}
        return await descend_constants(self.trials, base, choices, set_constant, origin, min(seconds, _POLISH_SECONDS))

    async def retry_winner(self, lessons: RunLessons) -> Version | None:
        for lesson in lessons.recalled:
            if lesson.kernel_key == lessons.key and lesson.verdict == "faster" and lesson.change:
                return await self.trials.verify(self.trials.source.edited(lesson.change.after), origin_of(lesson))
        return None

    async def tune(self, lessons: RunLessons, seconds: float) -> list[Version]:
        original, seconds = self._journal.versions[0], min(seconds, _TUNER_SECONDS)
        if not (self._target.submission and (choices := find_choices(original.text, discover=True))):
            return []
        self._journal.report(Progress(message=f"Tuning {', '.join(choices)}"))
        return await descend_constants(self.trials, original, choices, set_constant, Origin("tuner", ""), seconds)

    def nothing_found(self, trials: str) -> str:
        if self._journal.settings.llm.provider == "none" and not self._journal.judged():
            return (
                f"Nothing was tried: writing a `{self._target.entry_name}` takes a model. Set "
                f"{KEY_SETTINGS}, or carry the prompts to one yourself with --llm manual:DIR."
            )
        best = max(map(gain, self._journal.judged()), default=0)
        return f"Nothing faster found in {trials}." + (f" The best ran at {best:.2f}x." if best else "")


def _installed(names: tuple[str, ...]) -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    return {name: package.version for name, package in found.items() if package}


_DECLARATION = re.compile(r"(?i)#+[ \t]*@?kopt\b[ \t:-]*tune\b(.*)")
_ITEM = re.compile(r"(\w+)[ \t]+in[ \t]+([\d, \t]+)")
_NAMED_LIKE_A_TILE = re.compile(r"(?i)(?:^|_)(?:block|tile|warps|stages)(?:_|$)")


def find_choices(text: str, discover: bool) -> dict[str, tuple[int, ...]]:
    """The other values to try: those that `# kopt: tune` lists and, with `discover`, a tile's half and multiples."""
    current = {name: int(text[start:end], 0) for name, (start, end) in _constants(text).items()}
    choices = {
        name: tuple(filter(None, (value * 2, value * 4, value // 2)))
        for name, value in current.items()
        if discover and _NAMED_LIKE_A_TILE.search(name) and value.bit_count() == 1
    }
    declared = _ITEM.findall(";".join(_DECLARATION.findall(text)))
    choices |= {name: tuple(map(int, re.findall(r"\d+", values))) for name, values in declared}
    return {
        name: tuple(value for value in values if value != current[name])
        for name, values in choices.items()
        if name in current
    }


def set_constant(text: str, name: str, value: int) -> str:
    start, end = _constants(text)[name]
    return f"{text[:start]}{value}{text[end:]}"


def _constants(text: str) -> dict[str, tuple[int, int]]:
    """Where each name is last given an integer literal, bare or in `tl.constexpr(...)`."""
    try:
        tree = parse(Source(path="", text=text))
    except InputError:
        return {}
    scopes, spans = Scopes(text, tree), {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), value=value):
                if isinstance(value, ast.Call) and value.args and ast.unparse(value.func).endswith(".constexpr"):
                    value = value.args[0]
                if isinstance(value, ast.Constant) and type(value.value) is int:
                    spans[name] = scopes.start(value), scopes.end(value)
    return spans


class PythonTrials(Trials[PythonEntry]):
    def __init__(self, target: PythonTarget, executor: Executor, journal: Journal) -> None:
        super().__init__(target.original, Project(), executor, journal)
        self.target = target
        self._options = target.options.model_copy(update=journal.settings.model_dump(include={"epsilon", "aggregator"}))

    def changes(self, version: Version) -> tuple[FileChange, ...]:
        """A problem is the test, and is never edited: its solution is a new file."""
        if self.target.submission:
            return super().changes(version)
        return (FileChange(path=self.target.output, before="", after=version.text),)

    async def _build(self, source: Source) -> PythonEntry:
        return self.target.entry(source.text)

    def _identify(self, built: PythonEntry) -> tuple[Source, str]:
        return self.source.edited(built.source.text), digest(self.target.key, built.source.text)

    async def _judge(self, built: PythonEntry, screening: bool) -> Outcome:
        # Until there is an offer any gain wins, so timing torch.compile now spares the winner a second trial.
        old = self.target.submission
        return await self._gate(built, old, screening, compiled=not (screening or old or self.journal.run.offer))

    async def _judge_winner(self, built: PythonEntry, version: Version) -> Version:
        outcome, old = version.outcome, self.target.submission
        lacks_compiled = self._options.compiled and self.journal.run.offer is not None and not old
        if not outcome or outcome.screening or lacks_compiled:
            outcome = await self._gate(built, old, screening=False, compiled=not old)
        if outcome.verdict in ("faster", "correct") and "load_inline" in built.source.text:
            # The user's PyTorch will build it whole, which kopt's quicker build cannot vouch for.
            stock = await self._gate(built, None, screening=True, compiled=False, stock_build=True)
            outcome = stock.model_copy(update={"screening": False}) if stock.rejected else outcome
        if old and outcome.verdict == "faster":
            outcome = _with_baselines(outcome, await self._gate(built, None, screening=False, compiled=True))
        elif not old:
            outcome = outcome.model_copy(update={"speedup_over_eager": outcome.speedup})
        return version.model_copy(update={"outcome": outcome})

    async def _gate(
        self, entry: PythonEntry, old: PythonEntry | None, screening: bool, compiled: bool, stock_build: bool = False
    ) -> Outcome:
        options = self._options.model_copy(
            update={"screening": screening, "compiled": compiled and self._options.compiled, "stock_build": stock_build}
        )
        try:
            return await self.executor.judge_python(self.target.problem, entry, options, old)
        except KilledError:
            raise
        except (InputError, UnavailableError) as error:
            if options.compiled:
                # A third worker may be one too many for the device's memory, which is no fault of the entry.
                outcome = await self._gate(entry, old, screening, compiled=False)
                skipped = Check(name="torch.compile", status="not run", detail=str(error))
                return outcome.model_copy(update={"checks": (*outcome.checks, skipped)})
            await self.check_original()
            return Outcome(verdict="invalid", reason=f"It could not be run here: {error}", device=self.executor.facts)

    async def check_original(self) -> None:
        """Raises if the trouble is the device's, the problem's or the user's own submission's, which ends the run."""
        plain = self._options.model_copy(update={"screening": True, "compiled": False})
        await self.executor.bench_python(self.target.problem, self.target.submission, plain)


def _with_baselines(over_submission: Outcome, over_eager: Outcome) -> Outcome:
    if over_eager.rejected:
        return over_eager
    return over_submission.model_copy(
        update={
            "reason": f"{over_submission.reason} {over_eager.reason}",
            "speedup_over_eager": over_eager.speedup,
            "speedup_over_compiled": over_eager.speedup_over_compiled,
        }
    )
