"""Differences between two versions of a file: as edits, as a patch, and carried over to a third version."""

from codecs import BOM_UTF8
from collections.abc import Callable
from contextlib import suppress
from difflib import unified_diff as diff_lines
from pathlib import Path

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.program import ProgramReport
from kopt_daemon.core.run import Offer
from kopt_daemon.core.source import FileChange, Kernel, Project, Source, Span, TextEdit
from kopt_daemon.source.annotations.project_tables import has_new_annotations
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.edits.splice import splice_kernel
from kopt_daemon.source.embedded.views import read_embedded, same_code, written_back
from kopt_daemon.source.launches.sites import every_launch_site, with_users
from kopt_daemon.source.preprocessing.headers import project_root
from kopt_daemon.source.preprocessing.view_heading import flags_of, is_view
from kopt_daemon.source.slices.slicing import kernel_key, launches_key
from kopt_daemon.source.text.decoding import encoded, saved_encoding
from kopt_daemon.source.text.files import read_source
from kopt_daemon.source.text.lines import changed_lines, common_length, with_line_ends_of
from kopt_daemon.source.text.tokens import split_lines


def minimal_edits(before: str, after: str) -> tuple[TextEdit, ...]:
    """Ordered edits of `before` that do not overlap, and never fall between a CR and its LF."""
    old, new = split_lines(before), split_lines(after)
    edits, offset, line = [], 0, 0
    for hunk in changed_lines(old, new):
        offset += sum(map(len, old[line : hunk.start]))
        line = hunk.start
        edits.append(_trimmed(offset, "".join(old[hunk.start : hunk.end]), "".join(hunk.lines)))
    return tuple(edits)


def unified_diff(change: FileChange) -> str:
    """A patch for `git apply` or `patch -p1` at the project's root."""
    change = _on_disk(change) if is_view(change.before) else change
    path = Path(change.path).resolve()
    name = path.relative_to(project_root(path.parent, Project()) or path.parent).as_posix()
    # To both tools, the mark is part of the first line.
    mark = "\ufeff" if saved_encoding(path)[0] == BOM_UTF8 else ""
    before, after = _patch_lines(mark + change.before), _patch_lines(mark + change.after)
    lines = diff_lines(before, after, _patch_name(f"a/{name}"), _patch_name(f"b/{name}"))
    return "".join(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines)


def encoded_diff(change: FileChange) -> bytes:
    """The patch with its lines in the file's own bytes, which the tools compare. They cannot patch UTF-16 at all."""
    encoding = saved_encoding(Path(change.path))[1]
    names, start, hunks = unified_diff(change).partition("\n@@")
    return names.encode() + encoded(start + hunks, "utf-8" if encoding.startswith("utf") else encoding)


def rebase_offer(offer: Offer, current_text: Callable[[str], str], kernel_name: str) -> list[FileChange] | None:
    """The offer as changes of today's texts, or None if any part of what was verified has been edited."""
    changes = offer.changes
    if has_new_annotations(offer.project, changes[0].path, kernel_name):
        return None
    current = [current_text(change.path) for change in changes]
    if is_view(changes[0].before):
        merged = rebase(changes[0], current[0], kernel_name, offer.project)
        return None if merged is None else [FileChange(path=changes[0].path, before=current[0], after=merged)]
    rebased = []
    for change, text in zip(changes, current, strict=True):
        after = text if text == change.after else rebase(change, text, kernel_name, offer.project)
        if after is None:
            return None
        rebased.append(FileChange(path=change.path, before=text, after=after))
    home, known = Source(path=changes[0].path, text=current[0]), {change.path for change in changes}
    kernels = _named(home, kernel_name, offer.project)
    sites = (site for each in kernels for site in every_launch_site(with_users(home, each), each))
    # A launch in a file that the search never saw would keep the old geometry.
    return None if any(site.source.path not in known for site in sites) else rebased


def rebase_program(offer: Offer, program: ProgramReport, current_text: Callable[[str], str]) -> list[FileChange] | None:
    """The same for a whole program's patch, which holds the edits of several kernels."""
    changes, names = [], [each.name.rpartition("::")[2] for each in program.edited]
    for change in offer.changes:
        text = current_text(change.path)
        if program.kept_fusions:  # These rest on what the rest of the file does not do, so any edit may undo them.
            merged: set[str | None] = {change.after if text in (change.before, change.after) else None}
        else:
            merged = {text if text == change.after else rebase(change, text, name, offer.project) for name in names}
        if len(merged) != 1 or (after := merged.pop()) is None:
            return None
        changes.append(FileChange(path=change.path, before=text, after=after))
    return changes


def rebase(change: FileChange, current_text: str, kernel_name: str, project: Project | None = None) -> str | None:
    """`current_text` with the change applied, or None if the user has since edited what was verified."""
    if is_view(change.before) and not is_view(current_text):
        return _rebase_strings(change, current_text, kernel_name, project)
    if current_text == change.before:
        return change.after

    def keys(text: str) -> list[str]:
        source = Source(path=change.path, text=text)
        kernels = _named(source, kernel_name, project)
        return [kernel_key(source, each) for each in kernels] or [launches_key(source, kernel_name, project)]

    merged = merge(change.before, change.after, current_text)
    if merged is None or keys(current_text) != keys(change.before) or keys(merged) != keys(change.after):
        return None
    return merged


def restore_kernel(current: Source, kernel: Kernel, old_text: str) -> str:
    """The current file, with the kernel, its helpers and its launchers as they were in an earlier version."""
    return splice_kernel(current, kernel, old_text, only_related=True)


def _rebase_strings(change: FileChange, python: str, kernel_name: str, project: Project | None) -> str | None:
    """For a change of a view. Raises InputError if the file's strings cannot hold it."""
    views = read_embedded(Source(path=change.path, text=python)).views
    for view in sorted(views, key=lambda each: not same_code(each.text.value, change.before)):
        text = view.text.value
        if same_code(text, change.before):
            return written_back(view, change.after)
        if same_code(text, change.after):
            return python
        if flags_of(text) == flags_of(change.before) and (merged := rebase(change, text, kernel_name, project)):
            return written_back(view, merged)
    return None


def _on_disk(change: FileChange) -> FileChange:
    """A change of a view as one of its Python file, if the file is still there and can hold both versions."""
    words = set(change.before.split())
    with suppress(InputError, ValueError):
        views = read_embedded(read_source(change.path)).views
        view = min(views, key=lambda each: len(words.symmetric_difference(each.text.value.split())))
        before, after = (written_back(view, text) for text in (change.before, change.after))
        return FileChange(path=change.path, before=before, after=after)
    return change


def _named(source: Source, name: str, project: Project | None) -> list[Kernel]:
    return [each for each in find_kernels(source, project) if name in (each.name, each.qualified_name)]


def _trimmed(offset: int, old: str, new: str) -> TextEdit:
    prefix = old[: common_length(old, new)].removesuffix("\r")
    old, new = old[len(prefix) :], new[len(prefix) :]
    tail = common_length(old[::-1], new[::-1])
    if tail and old[-tail] == "\n" and "\r" in (old[:-tail][-1:], new[:-tail][-1:]):
        tail -= 1
    start = offset + len(prefix)
    return TextEdit(span=Span(start=start, end=start + len(old) - tail), text=new[: len(new) - tail])


def _patch_name(name: str) -> str:
    """As git writes it: quoted if it holds a special character, and ended by a tab if it holds a space."""
    escaped = "".join(f"\\{ord(each):03o}" if each < " " or each in '"\\' else each for each in name)
    return (name if escaped == name else f'"{escaped}"') + ("\t" if " " in name else "")


def _patch_lines(text: str) -> list[str]:
    """`patch` ends a line at LF alone."""
    *lines, last = text.split("\n")
    return [line + "\n" for line in lines] + ([last] if last else [])


def merge(base: str, ours: str, theirs: str) -> str | None:
    """A three-way merge by lines. Line ends are left out of it, since editors unify them."""
    lines, our_lines, their_lines = (
        [line.rstrip("\r\n") for line in split_lines(text + "\n")] for text in (base, ours, theirs)
    )
    merged: list[str] = []
    position = 0
    for hunk in sorted(changed_lines(lines, our_lines) + changed_lines(lines, their_lines), key=lambda each: each[:2]):
        if hunk.start < position:
            return None
        merged += lines[position : hunk.start] + hunk.lines
        position = hunk.end
    return with_line_ends_of(theirs, "\n".join(merged + lines[position:]))
