"""Keeps apart the names that separate edits add to one file. A model sees only its own kernel, and favours a few."""

from collections.abc import Iterable, Sequence

from kopt_daemon.core.source import FileChange, Project, Source
from kopt_daemon.search.tuner.body import unused_name
from kopt_daemon.source.declarations.symbols import symbols_of
from kopt_daemon.source.preprocessing.unit import load_unit
from kopt_daemon.source.text.brackets import replace_names
from kopt_daemon.source.text.tokens import identifiers


def added_names(changes: Sequence[FileChange], project: Project) -> set[str]:
    """Those that the changes declare outside any function."""
    units = (load_unit(Source(path=each.path, text=each.after), project) for each in changes)
    declared = {name for unit in units for piece in symbols_of(unit, False).pieces for name in piece.names}
    return declared - identifiers(" ".join(each.before for each in changes))


def new_names(names: Iterable[str], suffix: str, changes: Sequence[FileChange]) -> dict[str, str]:
    """For each name, one that the changed files lack."""
    text = " ".join(each.after for each in changes)
    return {name: unused_name(f"{name}{suffix}", text) for name in names}


def renamed(changes: Sequence[FileChange], names: dict[str, str]) -> tuple[FileChange, ...]:
    return tuple(
        FileChange(path=each.path, before=replace_names(each.before, names), after=replace_names(each.after, names))
        for each in changes
    )
