"""The answer to `lookup`: the methods, recipes and lessons that match some words."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from kopt_daemon.llm.prompts import render
from kopt_daemon.search.lessons import Method, RunLessons
from kopt_daemon.search.recipes.fitting import RecipeBook
from kopt_daemon.search.recipes.writing import example_of

T = TypeVar("T")

_MOST_METHODS = 8
_MOST_RECIPES = 4


def look_up(words: str, methods: Sequence[Method], book: RecipeBook | None, lessons: RunLessons) -> str:
    """With no words, all of `methods` match, and the recipes that may fit the kernel."""
    wanted = re.findall(r"\w+", words.casefold())

    def matches(text: str) -> int:
        return sum(word in text.casefold() for word in wanted) if wanted else 1

    def ranked(items: Iterable[T], text_of: Callable[[T], str]) -> list[T]:
        return sorted((each for each in items if matches(text_of(each))), key=lambda each: -matches(text_of(each)))

    named = book.recipes.get(words.strip().casefold()) if book else None
    listed = () if not book else book.recipes.values() if wanted else book.fitting or book.likely(lessons.traits)
    found = [named] if named else ranked(listed, lambda each: f"{each.name} {each.summary}")[:_MOST_RECIPES]
    methods = ranked(methods, lambda each: " ".join((each.name, each.advice, *each.findings, *each.traits)))
    return render(
        "lookup",
        methods=methods[:_MOST_METHODS],
        recipes=found,
        recognized=book.operations if book and found else {},
        code=named and example_of(named),
        **lessons.for_prompt(lambda lesson: bool(matches(f"{lesson.method} {lesson.reason}"))),
    ).strip()
