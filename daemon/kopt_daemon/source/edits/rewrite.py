"""Writes a new launch geometry, or a model's proposal, into the user's file with the smallest diff."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.annotations.lines import annotation_lines, without_annotations
from kopt_daemon.source.annotations.parser import read_annotations
from kopt_daemon.source.declarations.kernels import counterpart, find_kernels
from kopt_daemon.source.edits.geometry_locals import (
    MUTATIONS,
    Local,
    declared_locals,
    feeding,
    keeps_value,
    ranges_to_delete,
    used_only_in,
    uses_of,
)
from kopt_daemon.source.edits.launch_names import at_site
from kopt_daemon.source.edits.splice import splice_kernel, splice_launchers, without_orphans
from kopt_daemon.source.launches.fixed_geometry import fixed_geometry_reason
from kopt_daemon.source.launches.sites import LaunchSite, every_launch_site, find_launch_sites
from kopt_daemon.source.preprocessing.preprocessor import Range, is_balanced
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.text.brackets import Fragment, is_wrapped, split_list, variables_in
from kopt_daemon.source.text.lines import Replacement, apply_replacements, indent_at, removal, with_line_ends_of
from kopt_daemon.source.text.tokens import identifiers, line_start, split_lines, tokens

OPT_IN_ATTRIBUTE = "cudaFuncAttributeMaxDynamicSharedMemorySize"

_CONFIGURATION = re.compile(r"<<<(.*)>>>")


def rewrite_launches(source: Source, kernel: Kernel, grid: str, block: str, shared: str | None = None) -> Source | None:
    """Changes every launch, in `source.others` too; None if one cannot be. `shared=None` keeps each launch's own.

    The expressions are in the kernel's parameter names.
    """
    sites, annotations = every_launch_site(source, kernel), read_annotations(source, kernel)
    wanted = [grid, block] if shared is None else [grid, block, shared]
    dimensions = set(annotations.dimensions) - {each.name for each in kernel.parameters}
    values = [[value for each in wanted if (value := at_site(each, kernel, site))] for site in sites]
    if dimensions.intersection(variables_in(" ".join(wanted))) or any(len(each) < len(wanted) for each in values):
        return None
    rewritten = write_launches(source, kernel, values)
    if rewritten is None or annotations.launch is None:
        return rewritten
    launch = read_annotations(rewritten, counterpart(kernel, rewritten) or kernel).launch or annotations.launch
    return rewritten.edited(_with_launch_annotation(rewritten.text, launch.place.line, wanted))


def write_launches(source: Source, kernel: Kernel, values: Sequence[Sequence[str]]) -> Source | None:
    """Gives each of `every_launch_site` its grid, block and perhaps shared size, written in that launch's names."""
    sites = every_launch_site(source, kernel)
    if not sites or fixed_geometry_reason(source, kernel):
        return None

    def rewritten(view: Source) -> str:
        own = [(site, list(each)) for site, each in zip(sites, values, strict=True) if site.source.path == view.path]
        replacements = _rewrite_sites(view, kernel, own)
        return _with_current_opt_in(view.edited(apply_replacements(view.text, replacements)), kernel)

    return edit_each_file(source, rewritten)


def merge_proposal(source: Source, kernel: Kernel, code: str) -> Source:
    """Splices in a kernel with its helpers, and either its launchers or a `// kopt: launch <<<...>>>` line."""
    code = re.sub(r"\r\n?", "\n", code)
    written = (f"{line.keyword} {line.body}" for line in annotation_lines(code) if line.keyword != "keep")
    launches, code = [line for line in written if "launch" in line], without_annotations(code)
    _check_complete(Source(path=source.path, text=code), kernel, has_launch=bool(launches))
    code, others = splice_launchers(source, kernel, code)
    merged = source.edited(splice_kernel(source, kernel, code), others)
    edited = counterpart(kernel, merged)
    if edited is None:
        raise InputError(f"After the merge the file no longer defines {kernel.name}. Send its whole definition.")
    return without_dead_code(source, kernel, _with_launch(merged, edited, launches[-1]) if launches else merged)


def without_dead_code(original: Source, kernel: Kernel, edited: Source) -> Source:
    """Removes the launchers' variables, and the file's helpers and constants, that the edit left without a reader."""
    before = {view.path: {each.name for each in _unread_locals(view, kernel)} for view in original.views()}
    launched = counterpart(kernel, edited) or kernel  # Its parameters may have changed.

    def cleaned(view: Source) -> str:
        code = recent_unit(view, kernel.project).main.code
        dead = [each for each in _unread_locals(view, launched) if each.name not in before[view.path]]
        return apply_replacements(view.text, _deletions(view.text, used_only_in(code, dead, [])))

    edited = edit_each_file(edited, cleaned)
    return edited.edited(without_orphans(original, kernel, edited))


def _unread_locals(source: Source, kernel: Kernel) -> list[Local]:
    unit = recent_unit(source, kernel.project)
    code, starts = unit.main.code, [site.span.start for site in find_launch_sites(source, kernel)]
    functions = (each for each in unit.declarations if any(each.start < at < each.end for at in starts))
    found = (each for function in functions for each in declared_locals(code, (function.start, function.end)))
    # What other build flags switch on may read a variable too.
    inactive = identifiers(" ".join(source.text[start:end] for start, end in unit.main.inactive))
    in_macros = identifiers(" ".join(each.argument for each in unit.main.definitions))
    removable = [each for each in found if _is_removable(each) and each.name not in inactive | in_macros]
    return used_only_in(code, removable, [])


def _is_removable(local: Local) -> bool:
    return MUTATIONS.isdisjoint(tokens(" ; ".join(local.expressions)))


def _deletions(text: str, unused: Sequence[Local]) -> Iterator[Replacement]:
    """A declaration that a later value needs stays, without its own value."""
    statements = {span for each in unused for span in (each.statement, *each.ranges[1:])}
    for start, end in ranges_to_delete([each for each in unused if not each.is_reused]):
        yield removal(text, start, end) if (start, end) in statements else (start, end, "")
    for local in (each for each in unused if each.is_reused):
        yield (*local.declarator, local.name)
        yield from (removal(text, *each.span) for each in local.assignments)


def add_shared_opt_in(source: Source, kernel: Kernel) -> Source:
    """Puts the call that allows more than 48 KiB of dynamic shared memory before each launch that asks for some."""
    sites = [site for site in every_launch_site(source, kernel) if not site.in_macro]

    def opted_in(view: Source) -> str:
        code = recent_unit(view, kernel.project).main.code
        calls = (each for site in sites if site.source.path == view.path for each in _opt_in(view.text, code, site))
        return with_line_ends_of(view.text, apply_replacements(view.text, calls))

    return edit_each_file(source, opted_in)


def edit_each_file(source: Source, edit: Callable[[Source], str]) -> Source:
    home, *others = (Source(path=view.path, text=edit(view)) for view in source.views())
    return source.edited(home.text, others)


def _rewrite_sites(
    source: Source, kernel: Kernel, sites: Sequence[tuple[LaunchSite, list[str]]]
) -> Iterator[Replacement]:
    by_function: dict[Range, dict[Fragment, str]] = defaultdict(dict)
    unit = recent_unit(source, kernel.project)
    for site, values in sites:
        function = unit.declaration_at(site.span.start)
        assert function
        changes = zip((site.grid, site.block, site.shared), values, strict=False)
        differing = {old: new for old, new in changes if old and tokens(old.text) != tokens(new)}
        by_function[function.start, function.end] |= differing
        if site.shared is None and values[2:] not in ([], ["0"]):
            yield site.block.span.end, site.block.span.end, f", {values[2]}"
    for span, changed in by_function.items():
        yield from _rewrite_function(source.text, unit.main.code, span, changed)


def _check_complete(proposal: Source, kernel: Kernel, has_launch: bool) -> None:
    unit = recent_unit(proposal, kernel.project)
    code = unit.main.code
    if not is_balanced(code):
        raise InputError("The code's brackets do not balance; it may have been cut off. Send complete definitions.")
    names = [each.name for each in find_kernels(proposal, kernel.project)]
    if names and kernel.name not in names + list(identifiers(code)):
        raise InputError(f"The code defines {', '.join(names)} but not {kernel.name}. Keep the kernel's name.")
    if not (has_launch or unit.main.definitions or any(each.declarator.names for each in unit.declarations)):
        raise InputError(f"The code defines nothing. Send the whole definition of {kernel.name}.")
    statements = (code[each.start : each.end] for each in unit.declarations if each.body is None)
    if loose := next((each for each in statements if "<<<" in each), None):
        raise InputError(
            f"`{' '.join(loose.split())}` stands outside any function. "
            "Give the launch as `// kopt: launch <<<grid, block, shared>>>`, or send the whole launcher."
        )


def _with_launch(source: Source, kernel: Kernel, line: str) -> Source:
    configuration = _CONFIGURATION.search(line)
    values = split_list(configuration[1]) if configuration else []
    if not 2 <= len(values) <= 4 or not all(values):
        raise InputError(f"`{line.strip()}` is not a launch. Write `// kopt: launch <<<grid, block, shared>>>`.")
    shared = values[2] if len(values) > 2 else None
    if rewritten := rewrite_launches(source, kernel, values[0], values[1], shared):
        return rewritten
    unspelled = every_launch_site(source, kernel) and "a launch does not spell out a value that these expressions need"
    reason = fixed_geometry_reason(source, kernel) or unspelled or "no launch of it is visible"
    raise InputError(f"The geometry of {kernel.name} cannot change: {reason}. Leave out the launch line.")


def _with_launch_annotation(text: str, line: int, values: list[str]) -> str:
    lines = split_lines(text)
    written = lines[line - 1]
    first, last = written.index("<<<") + 3, written.rindex(">>>")
    kept = split_list(written[first:last])[len(values) :]
    lines[line - 1] = written[:first] + ", ".join(values[:2] if values[2:] == ["0"] else values + kept) + written[last:]
    return "".join(lines)


def _rewrite_function(text: str, code: str, function: Range, changed: dict[Fragment, str]) -> Iterator[Replacement]:
    """A variable that only the changed launches used takes the new value; others that it leaves unused are removed."""
    holes = [(old.span.start, old.span.end) for old in changed]
    still_named = {name for new in changed.values() for name in variables_in(new)}
    feeders = feeding(code, declared_locals(code, function), holes)
    harmless = [each for each in feeders if each.name not in still_named and _is_removable(each)]
    unused = used_only_in(code, harmless, holes)
    inline = dict(changed)
    for local in list(unused):
        uses = [old for old in changed if old.text == local.name and old.span.start in uses_of(code, local)]
        if len({changed[old] for old in uses}) == 1 and (new := _redeclared(code, local, uses[-1], changed[uses[-1]])):
            unused.remove(local)
            inline = {old: value for old, value in inline.items() if old not in uses}
            yield (*local.declarator, new)
    yield from ((old.span.start, old.span.end, new) for old, new in inline.items())
    yield from _deletions(text, unused)


def _redeclared(code: str, local: Local, use: Fragment, value: str) -> str | None:
    """The variable's declarator with the new value, if the value means the same there and fits its type."""
    is_dim3 = value.startswith("dim3") and is_wrapped(value[4:].strip())
    if local.assignments or re.search("static|constexpr", local.qualifiers) or (is_dim3 and local.type != "dim3"):
        return None
    if not keeps_value(code, value, local, use.span.start):
        return None
    written = code[local.declarator[0] : local.declarator[1]]
    if local.type != "dim3" or re.match(r"\w+\s*=", written):
        return f"{local.name} = {value}"
    return local.name + (value[4:].strip() if is_dim3 else f"({value})")


def _with_current_opt_in(source: Source, kernel: Kernel) -> str:
    """An opt-in call that stands just before a launch follows that launch's new size."""
    if OPT_IN_ATTRIBUTE not in source.text:
        return source.text
    code = recent_unit(source, kernel.project).main.code
    sites = (site for site in find_launch_sites(source, kernel) if _existing_opt_in(code, site))
    return apply_replacements(source.text, (each for site in sites for each in _opt_in(source.text, code, site)))


def _existing_opt_in(code: str, site: LaunchSite) -> re.Match[str] | None:
    call = re.compile(
        rf"cudaFuncSetAttribute\s*\(\s*{re.escape(site.name.text)}\b[^;]*{OPT_IN_ATTRIBUTE},\s*([^;]*)\);\s*$"
    )
    found = call.search(code, max(0, site.span.start - 1000), site.span.start)
    return found if found and found[1].count("(") == found[1].count(")") else None


def _opt_in(text: str, code: str, site: LaunchSite) -> Iterator[Replacement]:
    if site.shared is None or site.shared.text == "0":
        if (stale := _existing_opt_in(code, site)) and code[: stale.start()].rstrip().endswith((";", "{", "}")):
            yield removal(text, stale.start(), stale.end(1) + len(");"))
        return
    size = " ".join(site.shared.text.split())
    if existing := _existing_opt_in(code, site):
        yield (*existing.span(1), size)
        return
    start = site.span.start
    instance = re.sub(r"<\s*<\s*<$", "", code[start : site.configuration.start]).strip()
    call = f"cudaFuncSetAttribute({' '.join(instance.split())}, {OPT_IN_ATTRIBUTE}, {size});"
    if code[max(0, start - 5000) : start].rstrip().endswith((";", "{", "}")):
        alone = not code[line_start(text, start) : start].strip()
        yield start, start, call + ("\n" + indent_at(text, start) if alone else " ")
    else:  # The launch is the whole body of an `if` or a loop.
        end = code.find(";", site.span.end) + 1
        yield from ((start, start, f"{{ {call} "), (end, end, " }"))
