"""Gives each block its own copy of a small array that the kernel only adds to."""

import re
from dataclasses import replace

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.search.tuner.body import KernelBody, bare, mentions
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import dependents, names_in, root_name
from kopt_daemon.search.tuner.statement_rules import nest_guards
from kopt_daemon.source.declarations.symbols import symbols_of
from kopt_daemon.source.edits.launch_names import LaunchNames
from kopt_daemon.source.launches.sites import every_launch_site
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.text.brackets import closing, split_list, variables_in

_MOST_BINS = 4096
_FIRST_BINS = 1024
_INDEX = r"(?:[^,()]|\((?:[^()]|\([^()]*\))*\))+"
_ADDITION = rf"atomicAdd\s*\(\s*(?:&\s*{{0}}\s*\[({_INDEX})\]|{{0}}\s*(?:\+\s*({_INDEX}))?)\s*,"
_ITEM_SIZE = re.compile(r"\s*\*\s*sizeof\s*\([^()]*\)|sizeof\s*\([^()]*\)\s*\*\s*")


def stated_bins(prepared: CompiledKernel) -> dict[str, tuple[str, int]]:
    """The length of each buffer that the launcher clears, in the constants by which it does so. An extent that kopt
    had to guess, or today's value of a constant, must never become the size of an array in the user's code."""
    kernel, plan = prepared.kernel, prepared.builds[0].plan
    cleared = {fill.buffer for fill in plan.fills}
    counts = {each.name: int(each.extent) for each in plan.buffers if each.name in cleared and each.extent.isdecimal()}
    unit = recent_unit(prepared.source, kernel.project)
    above = (each for each in symbols_of(unit).pieces if each.file is not unit.main or each.end <= kernel.span.start)
    visible = {name for each in above for name in each.names}
    launches = [LaunchNames(site, kernel) for site in every_launch_site(prepared.source, kernel)] if counts else []
    bins = {}
    for index, parameter in enumerate(kernel.parameters):
        lengths = {
            _cleared_length(each, index, counts[parameter.name]) for each in launches if parameter.name in counts
        }
        if len(lengths) == 1 and (length := lengths.pop()) and set(variables_in(length)) <= visible:
            bins[parameter.name] = length, counts[parameter.name]
    return bins


def _cleared_length(names: LaunchNames, index: int, count: int) -> str | None:
    site = names.site
    if index >= len(site.arguments):
        return None
    code = site.source.text[: site.span.start]
    calls = list(re.finditer(rf"cudaMemset(?:Async)?\s*(\()[^,;]*\b{re.escape(site.arguments[index].text)}\s*,", code))
    arguments = split_list(code[calls[-1].end(1) : closing(code, calls[-1].start(1))]) if calls else []
    if len(arguments) < 3:
        return None
    size = bare(names.expanded(arguments[2]))
    length = bare(_ITEM_SIZE.sub("", size)) if _ITEM_SIZE.search(size) else size
    if names.value(length) == count:
        return length
    return None if variables_in(re.sub(r"sizeof\s*\([^()]*\)", "", size)) else str(count)


def can_share_bins(draft: KernelDraft) -> bool:
    """The threads along x share the copying, so another row of them would add the copy twice."""
    is_line = draft.block[1:] == (1, 1) and not re.search(r"threadIdx\.[yz]", draft.kernel)
    return is_line and "__shared__" not in draft.kernel + draft.helpers


def privatize_atomics(draft: KernelDraft, _value: str) -> KernelDraft | None:
    # A thread that returns early would miss the barriers, and its share of the copying.
    draft = replace(draft, kernel=nest_guards(draft.body))
    body = draft.body
    if body.find("return_statement"):
        return None
    for bins in dict.fromkeys((*draft.bins, *draft.item_bytes)):
        adds = [add for each in body.find("expression_statement") if (add := _addition(body.of(each), bins))]
        if not (kind := body.pointee(bins)) or not 0 < len(adds) == mentions(body.of(body.block), bins):
            continue
        work, copy = body.excerpt(body.block.start_byte + 1, body.end), draft.local_name(f"block_{bins}")
        length, count = draft.bins.get(bins, ("", 0))
        if 0 < count <= _MOST_BINS:
            work, adder = re.sub(rf"\b{bins}\b", copy, work), None
        elif all(_is_loaded(body, add[1] or add[2] or "") for add in adds):
            # The array may have any length, so only its start is copied.
            draft, length = draft.with_constant("kSharedBins", _FIRST_BINS)
            adder = draft.local_name(f"add_to_{bins}")
            work = re.sub(_ADDITION.format(bins), rf"{adder}(\1\2,", work)
        else:
            continue
        names = {"bins": bins, "copy": copy, "adder": adder, "bin": draft.local_name("bin")}
        text = body.render("privatize", **names, kind=kind, count=length, work=work)
        return draft.edited((body.block.start_byte + 1, body.end, f"\n{body.indent}{text}"))
    return None


def _addition(statement: str, bins: str) -> re.Match[str] | None:
    return re.match(_ADDITION.format(bins), statement)


def _is_loaded(body: KernelBody, index: str) -> bool:
    """Whether the index comes from memory, as a histogram's does."""
    loads = (root_name(body, each) for each in body.find("init_declarator") if "[" in body.field(each, "value"))
    return "[" in index or bool(names_in(index) & dependents(body, loads))
