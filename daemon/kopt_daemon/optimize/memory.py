"""What a run takes from the store's knowledge, and what it leaves there."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime

from kopt_daemon.model.build import Prepared
from kopt_daemon.model.finding import Bound
from kopt_daemon.model.lesson import Lesson
from kopt_daemon.model.run import Version
from kopt_daemon.model.source import FileChange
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

    def known_winner(self) -> tuple[Lesson, str] | None:
        """The best earlier result for this very kernel, as an edit of today's file. It has to pass the gate again."""
        for lesson in self.lessons:
            if lesson.change and lesson.verdict == "faster":
                text = rebase(lesson.change, self.original.source.text, self.original.kernel.name)
                if text is not None:
                    return lesson, text
        return None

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
        change = FileChange(path=source.path, before=source.text, after=version.text)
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
            diff=unified_diff(change),
            change=change if offer and offer.version == version.number else None,
            learned_at=datetime.now(UTC),
        )
