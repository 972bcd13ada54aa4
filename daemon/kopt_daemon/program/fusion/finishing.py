"""Tidies a verified fusion: removes the parameters that the fused kernel ignores, and the kernels that it replaced."""

import re
from collections.abc import Iterator, Sequence, Set

from kopt_daemon.core.source import FileChange, Kernel, Source
from kopt_daemon.program.fusion.pointers import macro_names
from kopt_daemon.program.fusion.stand_in import StandIn
from kopt_daemon.program.names import added_names, new_names
from kopt_daemon.search.tuner.body import mentions
from kopt_daemon.source.annotations.parser import with_comments
from kopt_daemon.source.declarations.kernels import counterpart
from kopt_daemon.source.edits.rewrite import edit_each_file, without_dead_code
from kopt_daemon.source.launches.fixed_geometry import fixed_geometry_reason, unseen_launch_reason
from kopt_daemon.source.launches.sites import every_launch_site, with_users
from kopt_daemon.source.preprocessing.preprocessor import mask_literals
from kopt_daemon.source.preprocessing.unit import load_unit
from kopt_daemon.source.text.brackets import Fragment, closing, replace_names, split_fragments
from kopt_daemon.source.text.files import read_source
from kopt_daemon.source.text.lines import Replacement, apply_replacements, comment_start, removal
from kopt_daemon.source.text.tokens import identifiers


def finished(stand_in: StandIn, source: Source, kernel: Kernel) -> Source:
    """`source` holds a verified version of the stand-in, which is `kernel`."""
    source = _without_unused_parameters(source, counterpart(kernel, source) or kernel)
    placeholder, standing = stand_in.source(stand_in.definition())
    source = without_dead_code(placeholder, standing, source)
    for each in stand_in.kernels:
        if (replaced := counterpart(each, source)) and _is_unused(source, each):
            code = load_unit(source, kernel.project).main.code
            floor = len(code[: replaced.span.start].rstrip())
            start = comment_start(source.text, floor, replaced.span.start)
            source = source.edited(apply_replacements(source.text, [removal(source.text, start, replaced.span.end)]))
    steps = ", then ".join(each.kernel.name if each.kernel else f"a {each.kind}" for each in stand_in.work)
    return source.edited(with_comments(source.text, counterpart(kernel, source) or kernel, [f"Fused from {steps}."]))


def with_names_apart(stand_in: StandIn, source: Source, others: Sequence[FileChange]) -> Source:
    """Renames what the fusion adds to the file wherever other edits, which it has not seen, add the same name."""
    views = (each for each in source.views() if each.path in stand_in.texts)
    own = [FileChange(path=each.path, before=stand_in.texts[each.path], after=each.text) for each in views]
    clashes = added_names(own, stand_in.row.unit.project) & identifiers(" ".join(each.after for each in others))
    names = new_names(clashes, "Fused", (*others, *own))
    return edit_each_file(source, lambda view: replace_names(view.text, names))


def _count(sources: Sequence[Source], name: str) -> int:
    """Inactive branches count too."""
    return sum(len(re.findall(rf"\b{re.escape(name)}\b", mask_literals(each.text))) for each in sources)


def _is_unused(source: Source, kernel: Kernel) -> bool:
    saved = with_users(read_source(kernel.file), kernel)
    files = {each.path: each for each in (*saved.views(), *source.views())}
    is_hidden = fixed_geometry_reason(saved, kernel) or unseen_launch_reason(saved, kernel)
    return not is_hidden and _count(list(files.values()), kernel.name) == 1


def _without_unused_parameters(source: Source, kernel: Kernel) -> Source:
    """Their arguments have no side effects, or the launches would not have formed a row."""
    unit, sites = load_unit(source, kernel.project), every_launch_site(source, kernel)
    opening = unit.main.code.index("(", kernel.name_span.end)
    end = closing(unit.main.code, opening)
    parameters = split_fragments(unit.main.code, opening + 1, end)
    body = mask_literals(source.text)[end : kernel.span.end]
    captured = macro_names("\n".join(file.text for file in unit.files))
    names = (each.name for each in kernel.parameters)
    unused = {at for at, name in enumerate(names) if not (name and (mentions(body, name) or name in captured))}
    is_plain = all(len(site.arguments) == len(parameters) == len(kernel.parameters) for site in sites)
    if not is_plain or len(unused) == len(parameters) or _count(source.views(), kernel.name) != 1 + len(sites):
        return source

    def edited(view: Source) -> str:
        lists = [site.arguments for site in sites if site.source.path == view.path]
        lists += [parameters] * (view.path == source.path)
        return apply_replacements(view.text, (edit for each in lists for edit in _removals(each, unused)))

    return edit_each_file(source, edited)


def _removals(items: Sequence[Fragment], places: Set[int]) -> Iterator[Replacement]:
    """An item goes with the comma after it, or if no later one stays, with that before it."""
    last = max(set(range(len(items))) - places)
    for at in sorted(places):
        span = items[at].span
        yield (span.start, items[at + 1].span.start, "") if at < last else (items[at - 1].span.end, span.end, "")
