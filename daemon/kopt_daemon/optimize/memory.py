"""What a run takes from the store's knowledge, and what it leaves there."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from kopt_daemon.model.build import Prepared
from kopt_daemon.model.finding import Bound
from kopt_daemon.model.lesson import Lesson
from kopt_daemon.model.run import Version
from kopt_daemon.model.source import Source
from kopt_daemon.optimize.journal import Journal, gain
from kopt_daemon.optimize.traits import device_code, find_traits
from kopt_daemon.source.edits import rebase, unified_diff
from kopt_daemon.source.slicing import kernel_key
from kopt_daemon.store.knowledge import Knowledge

_TUNER_HINTS = 4


@dataclass(frozen=True)
class Memory:
    original: Prepared
    journal: Journal
    key: str
    traits: tuple[str, ...]
    bound: Bound | None
    lessons: tuple[Lesson, ...]

    @classmethod
    async def recall(cls, original: Prepared, journal: Journal) -> "Memory":
        key = kernel_key(original.source, original.kernel)
        traits = find_traits(await asyncio.to_thread(device_code, original))
        diagnosis = journal.versions[0].diagnosis
        bound = diagnosis.bound if diagnosis else None
        lessons = await Knowledge(journal.store).recall(key, traits, bound, journal.run.device.name)
        return cls(original, journal, key, traits, bound, lessons)

    def known_winner(self) -> tuple[Lesson, Source] | None:
        """The best earlier result for this very kernel, as an edit of today's file. It has to pass the gate again."""
        for lesson in self.lessons:
            if lesson.verdict == "faster" and (source := self._replayed(lesson)):
                return lesson, source
        return None

    def _replayed(self, lesson: Lesson) -> Source | None:
        """Files are matched by name, since the project may have moved."""
        source, name = self.original.source, self.original.kernel.name
        if lesson.change is None or (text := rebase(lesson.change, source.text, name)) is None:
            return None
        changes, others = {Path(each.path).name: each for each in lesson.other_changes}, []
        for other in source.others:
            change = changes.get(Path(other.path).name)
            if (edited := rebase(change, other.text, name) if change else other.text) is None:
                return None
            others.append(Source(path=other.path, text=edited))
        return source.edited(text, others)

    def tuner_hints(self) -> list[dict[str, str]]:
        won = (lesson for lesson in self.lessons if lesson.author == "tuner" and lesson.verdict == "faster")
        return [lesson.parameters for lesson in won if lesson.parameters][:_TUNER_HINTS]

    async def learn(self) -> None:
        """Keeps what went through more than a first look: the model's proposals and the tuner's finalists."""
        verified = [version for version in self.journal.judged() if self._is_instructive(version)]
        offer = self.journal.run.offer
        # Lessons of one method replace each other, so the best goes last.
        verified.sort(key=lambda version: (offer is not None and offer.version == version.number, gain(version)))
        await Knowledge(self.journal.store).remember([self._lesson(version) for version in verified])

    def _is_instructive(self, version: Version) -> bool:
        outcome = version.outcome
        failed_variant = version.parameters and outcome and outcome.verdict == "invalid"
        return outcome is not None and not outcome.screening and not failed_variant

    def _lesson(self, version: Version) -> Lesson:
        assert version.outcome, "only judged versions teach"
        source, offer = self.original.source, self.journal.run.offer
        changes = source.changes_to(version.source(source.path))
        has_won = offer is not None and offer.version == version.number
        return Lesson(
            kernel=self.original.kernel.name,
            kernel_key=self.key,
            traits=self.traits,
            bound=self.bound,
            device=self.journal.run.device.name,
            author=version.author,
            method=version.method,
            parameters=version.parameters,
            verdict=version.outcome.verdict,
            speedup=version.outcome.speedup,
            reason=version.outcome.reason,
            diff="".join(map(unified_diff, changes)),
            change=changes[0] if has_won else None,
            other_changes=changes[1:] if has_won else (),
            learned_at=datetime.now(UTC),
        )
