"""A run's trials. Every candidate is built, judged, stored and reported here, and only here becomes an offer."""

import asyncio
import difflib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Generic, TypeVar

from kopt_daemon.core.errors import KilledError
from kopt_daemon.core.events import Progress
from kopt_daemon.core.outcome import Outcome
from kopt_daemon.core.run import Author, Offer, Version
from kopt_daemon.core.source import FileChange, Project, Source
from kopt_daemon.devices.executor import Executor
from kopt_daemon.search.journal import Journal, gain, is_rejected

BuiltT = TypeVar("BuiltT")
R = TypeVar("R")

MARGIN = 0.03
"""What a tuned variant must gain beyond the user's epsilon. The best of a hundred variants may be a few percent ahead
at one shape on one GPU, which is no reason to change a kernel."""
_MOST_FINALISTS = 4
_PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class Origin:
    """Where a candidate came from; these become its version's fields."""

    author: Author
    method: str
    parent: int = 0
    round: int = 0
    reasoning: str = ""
    parameters: dict[str, str] = field(default_factory=dict)
    conversation: int = 0

    def varied(self, parameters: dict[str, str], method: str | None = None) -> "Origin":
        """The origin of a variant. With no `method`, the parameters are constants, and are listed as `NAME = 32`."""
        if method is None:
            method = ", ".join(f"{name} = {value}" for name, value in parameters.items())
        return replace(self, method="; ".join(filter(None, (self.method, method))), parameters=parameters)


class Trials(ABC, Generic[BuiltT]):
    """Each kind of target says how to build and judge. A `KilledError` from here has left no trace of its trial."""

    def __init__(self, source: Source, project: Project, executor: Executor, journal: Journal) -> None:
        self.source = source
        self.project = project
        self.journal = journal
        self.executor = executor
        self.tuning_slots = asyncio.Semaphore(executor.width)
        """One is held for a whole search over variants, whose clock would otherwise run while others use the device."""
        self._builds: dict[Source, BuiltT | Outcome] = {}
        # Compiles run side by side, but each GPU takes one trial at a time.
        self._device = asyncio.Semaphore(executor.width)
        self._confirming = asyncio.Lock()

    @abstractmethod
    async def _build(self, source: Source) -> BuiltT | Outcome: ...

    @abstractmethod
    async def _judge(self, built: BuiltT, screening: bool) -> Outcome:
        """The gate, without the slow checks that only a winner gets."""

    @abstractmethod
    async def _judge_winner(self, built: BuiltT, version: Version) -> Version:
        """The version with its outcome after the whole gate."""

    @abstractmethod
    def _identify(self, built: BuiltT) -> tuple[Source, str]:
        """The text that was built, which building may have completed, and its fingerprint."""

    def changes(self, version: Version) -> tuple[FileChange, ...]:
        """What applying the version does to the user's files."""
        return self.source.changes_to(self.source_of(version))

    def source_of(self, version: Version) -> Source:
        return self.source.edited(version.text, version.others)

    async def build(self, source: Source) -> BuiltT | Outcome:
        if source not in self._builds:
            self._builds[source] = await retry_after_pause(lambda: self._build(source))
        return self._builds[source]

    async def screen(self, source: Source, origin: Origin, deadline: float = math.inf) -> Version | None:
        """A quick verification and timing, or the earlier version that is the same program. None if it cannot be
        launched, or once the deadline has passed."""
        if time.monotonic() > deadline:
            return None
        async with self._device:
            return self.journal.find(source) or await self._add(source, await self.build(source), origin, True)

    async def verify(self, source: Source, origin: Origin) -> Version:
        built = await self.build(source)
        known = self.journal.find(source if isinstance(built, Outcome) else self._identify(built)[0])
        if known and known.outcome and not known.outcome.screening:
            return known
        async with self._device:
            return await self._add(source, built, origin, screening=False)

    async def confirm(self, version: Version, margin: float = 0.0) -> Version:
        """Offers a version if it passes the whole gate, builds, and beats the standing offer by `margin` more
        than the user's epsilon. Returns it with its final outcome."""
        async with self._confirming:
            if not self.beats_offer(version, margin):
                return version
            self.journal.report(Progress(message=f"Verifying v{version.number} in full: {version.method}"))
            built = await self.build(self.source_of(version))
            if isinstance(built, Outcome):
                version = version.model_copy(update={"outcome": built})
            else:
                async with self._device:
                    version = await retry_after_pause(partial(self._judge_winner, built, version))
            await self.journal.record(version)
            outcome = version.outcome
            if outcome and outcome.verdict in ("faster", "correct") and self.beats_offer(version, margin):
                fields = version.model_dump(include={"author", "method", "reasoning"})
                fields |= {"changes": self.changes(version), "project": self.project}
                await self.journal.offer(Offer(version=version.number, outcome=outcome, **fields))
            return version

    def beats_offer(self, version: Version, margin: float = 0.0) -> bool:
        offer = self.journal.run.offer
        if version.outcome and version.outcome.verdict == "correct":
            if offer is None or offer.outcome.speedup or version.author != "model":
                return offer is None
            # Nothing can rank untimed versions, except that a model's rewrite goes further than a tuned launch, and
            # that a conversation may think better of what it submitted.
            offered = self.journal.versions[offer.version]
            is_own = offered.conversation == version.conversation > 0 and offered.number != version.number
            return offer.author == "tuner" or is_own
        return gain(version) > self.journal.speedup * (self.journal.noise + margin)

    async def offer_best(
        self, versions: Iterable[Version], margin: float = 0.0, base: Version | None = None
    ) -> list[Version]:
        """Confirms the best until one is offered, and returns those that the gate rejected. `base` is the proposal that
        the versions vary. It goes next after a rejection: a fault of its own is in them all, and needs a repair."""
        waiting = list(versions)
        rejected: list[Version] = []
        for _ in range(_MOST_FINALISTS):
            waiting = [version for version in waiting if self.beats_offer(version, margin)]
            if not waiting:
                break
            # Whatever broke the finalists is likely to break those that set the parameters which they all did.
            suspects = [set(bad.parameters) for bad in rejected]
            suspects += filter(None, [set.intersection(*suspects)] if suspects else [])
            unlike = [v for v in waiting if not any(each <= v.parameters.keys() for each in suspects)]
            finalist = self._simplest_of_the_fastest(unlike or waiting)
            waiting.remove(finalist)
            confirmed = await self.confirm(finalist, margin)
            if is_rejected(confirmed):
                rejected.append(confirmed)
                if base and base in waiting:
                    waiting.remove(base)
                    rejected += filter(is_rejected, [await self.confirm(base, margin)])
                if base and rejected[-1].number == base.number:
                    break
            elif gain(confirmed) * self.journal.noise >= gain(finalist) or self.journal.is_offered(confirmed):
                break
        return rejected

    def _simplest_of_the_fastest(self, versions: list[Version]) -> Version:
        bar = max(map(gain, versions)) / self.journal.noise
        tied = (version for version in versions if gain(version) >= bar)
        return min(tied, key=lambda version: (_changed_lines(self.changes(version)), -gain(version)))

    async def _add(self, source: Source, built: BuiltT | Outcome, origin: Origin, screening: bool) -> Version:
        version = await self._next_version(source, built, origin, screening)
        await self.journal.record(version)
        return version

    async def _next_version(self, source: Source, built: BuiltT | Outcome, origin: Origin, screening: bool) -> Version:
        """It must be recorded before anything else is awaited, or another would take its number."""
        if isinstance(built, Outcome):
            outcome, fingerprint = built, None
        else:
            outcome = await retry_after_pause(lambda: self._judge(built, screening))
            source, fingerprint = self._identify(built)
        return Version(
            number=len(self.journal.versions),
            text=source.text,
            others=source.others,
            fingerprint=fingerprint,
            outcome=outcome,
            **asdict(origin),
        )


async def retry_after_pause(job: Callable[[], Awaitable[R]]) -> R:
    """The executor has tried again at once already. A pause gives a shortage of memory the time to pass."""
    with suppress(KilledError):
        return await job()
    await asyncio.sleep(_PAUSE_SECONDS)
    return await job()


def _changed_lines(changes: Iterable[FileChange]) -> int:
    diffs = (difflib.unified_diff(each.before.split("\n"), each.after.split("\n"), n=0) for each in changes)
    return sum(line.startswith(("+", "-")) for lines in diffs for line in lines)
