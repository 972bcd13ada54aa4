"""What earlier runs learned, found again by a kernel's traits, its bottleneck and the device."""

import json
from collections.abc import Iterable

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.finding import Bound
from kopt_daemon.core.known_keys import without_keys
from kopt_daemon.core.run import Lesson
from kopt_daemon.store.database import moment
from kopt_daemon.store.store import Store

_CONSIDERED = 1000
_LEAST_LIKENESS = 0.6


class Knowledge:
    def __init__(self, store: Store) -> None:
        self._database = store.database

    async def remember(self, lessons: Iterable[Lesson]) -> None:
        async with self._database.transaction() as session:
            for given in lessons:
                # Keys go first: in lower case the store would not know one, and the id must fit what is read back.
                lesson = Lesson.model_validate_json(without_keys(given.model_dump_json()))
                words = (lesson.lesson_id, lesson.kernel, lesson.device, lesson.method, lesson.verdict, lesson.author)
                await session.run(
                    "save_lesson",
                    lesson_id=lesson.lesson_id,
                    kernel_key=lesson.kernel_key,
                    words=" ".join((*words, lesson.bound or "", *lesson.traits)).casefold(),
                    learned_at=moment(lesson.learned_at),
                    data=lesson.model_dump_json(),
                )

    async def search(self, text: str = "") -> tuple[Lesson, ...]:
        """The lessons that hold every word of `text`, newest first."""
        rows = await self._database.read("search_lessons", words=json.dumps(text.casefold().split()))
        return tuple(Lesson.model_validate_json(data) for (data,) in rows)

    async def forget(self, lesson_ids: Iterable[str]) -> None:
        """Forgets all of them, or none if one is unknown."""
        async with self._database.transaction() as session:
            for lesson_id in dict.fromkeys(lesson_ids):
                if not await session.run("find_lesson", lesson_id=lesson_id):
                    raise InputError(f"There is no lesson {lesson_id}. `kopt knowledge` lists those there are.")
                await session.run("forget_lesson", lesson_id=lesson_id)

    async def files_of(self, lesson: Lesson) -> list[str]:
        """Where a lesson that names no project may have been learned."""
        if lesson.change:
            return [lesson.change.path]
        said = lesson.model_dump(include={"kernel", "method", "reason"})
        rows = await self._database.read("lesson_files", **said, learned_at=moment(lesson.learned_at))
        return [file for (file,) in rows]

    async def recall(
        self, kernel_key: str, traits: Iterable[str], bound: Bound | None, device: str
    ) -> tuple[Lesson, ...]:
        """The lessons of this kernel and of similar ones: the closest first, and among those the largest gain."""
        rows = await self._database.read("recall_lessons", kernel_key=kernel_key, limit=_CONSIDERED)
        wanted = set(traits)
        ranked = []
        for lesson in (Lesson.model_validate_json(data) for (data,) in rows):
            shared = len(wanted & set(lesson.traits)) / max(len(wanted | set(lesson.traits)), 1)
            likeness = 2.0 if lesson.kernel_key == kernel_key else shared
            if likeness >= _LEAST_LIKENESS:
                circumstances = (lesson.device == device) + (bound is not None and lesson.bound == bound)
                ranked.append((likeness + circumstances / 10, lesson.speedup or 0.0, lesson))
        return tuple(lesson for *_, lesson in sorted(ranked, key=lambda entry: entry[:2], reverse=True))
