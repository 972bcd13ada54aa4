"""What the agent needs of a target."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from kopt_daemon.core.finding import Finding
from kopt_daemon.core.plan import Tunable
from kopt_daemon.core.run import Version
from kopt_daemon.core.source import Source
from kopt_daemon.llm.prompts import Proposal
from kopt_daemon.search.agent.tools import Tool
from kopt_daemon.search.lessons import Method
from kopt_daemon.search.recipes.fitting import RecipeBook
from kopt_daemon.search.trials import Origin, Trials

Inspections: TypeAlias = Mapping[type[Tool], Callable[[Any, Version], Awaitable[str]]]
"""A target's own tools, each called with its arguments and a version. Any `KoptError` goes to the model."""


@dataclass(frozen=True)
class CodeView:
    """The part of a version that a model is shown. No other line is quoted to it, or matched against its text."""

    text: str
    """In fenced blocks."""
    lines: Mapping[str, frozenset[int]]
    """The line numbers that it covers, by path."""


@dataclass(frozen=True)
class Analysis:
    """What is known of a version that builds: in words for the model, and as what methods are chosen by."""

    text: str
    traits: tuple[str, ...]
    arch: str
    findings: Sequence[Finding]


class AgentTarget(Protocol):
    language: str
    """Names the templates `LANGUAGE_system` and `LANGUAGE_task`."""
    methods: tuple[Method, ...]

    @property
    def trials(self) -> Trials[Any]: ...

    @property
    def is_timed(self) -> bool:
        """False where versions are only verified."""

    @property
    def inspections(self) -> Inspections: ...

    @property
    def recipes(self) -> RecipeBook | None:
        """None where the language has none."""

    def task_values(self) -> dict[str, object]:
        """What the template `LANGUAGE_task` reads."""

    async def view(self, source: Source) -> CodeView: ...

    async def diagnose(self, number: int, profile: bool = True) -> Version:
        """The version with what is known of its bottleneck. `profile` allows spending device time on that."""

    async def analyze(self, version: Version) -> Analysis | None:
        """With whatever `diagnose` found. None if it does not build, as when a header changed before a resume."""

    def parse(self, reply: str) -> Proposal | str:
        """The code in a reply's fenced blocks, or what to tell the model is missing."""

    async def edited(self, base: Version, replaced: Source, code: str) -> Source:
        """The candidate that `code`, if any, makes of `base` after its replacements. An `InputError` says why there is
        none. The result must be safe to `view`."""

    async def setter_for(self, version: Version, names: Collection[str]) -> Callable[[dict[str, str]], Source]:
        """A function that gives the version with these constants set. An `InputError` names one that is not there."""

    async def polish(self, base: Version, tunables: Sequence[Tunable], origin: Origin, seconds: float) -> list[Version]:
        """A verified version, and the variants of it that were screened."""
