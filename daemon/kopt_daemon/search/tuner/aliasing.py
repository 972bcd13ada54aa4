"""Whether a kernel's pointers are kept apart by every launch, and `__restrict__` where they are."""

import re

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.source import Kernel
from kopt_daemon.search.tuner.body import field_of, text_of
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.source.launches.fixed_geometry import fixed_geometry_reason
from kopt_daemon.source.launches.sites import LaunchSite, every_launch_site
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.text.brackets import strip_casts
from kopt_daemon.source.text.syntax import descendants

_ALLOCATION = r"\bcudaMalloc(?:Managed|Async|Pitch)?\s*\(\s*(?:\([\w\s*]+\)|\w+_cast\s*<[\w\s*]+>)?[\s(]*&\s*{}\s*[,)]"
_CHANGE = r"(?<![\w.>]){0}\s*(?:[-+]?=(?!=|\s*(?:0|NULL|nullptr)\s*[;,])|\+\+|--)|(?:\+\+|--|(?<!&)&)\s*{0}\b(?!\s*\[)"


def has_own_buffers(prepared: CompiledKernel) -> bool:
    """Whether all launches are in sight, and give each pointer parameter an allocation of its own."""
    source, kernel = prepared.source, prepared.kernel
    pointers = {each.name for each in kernel.parameters if each.type.count("*") == 1}
    buffers = [each for build in prepared.builds for each in build.plan.buffers]
    if any(each.holds_pointers or not (each.name in pointers or each.symbol) for each in buffers):
        return False
    sites = every_launch_site(source, kernel)
    return bool(sites) and not fixed_geometry_reason(source, kernel) and all(_keeps_apart(at, kernel) for at in sites)


def _keeps_apart(site: LaunchSite, kernel: Kernel) -> bool:
    unit = recent_unit(site.source, kernel.project)
    if (function := unit.declaration_at(site.span.start)) is None or site.in_macro:
        return False
    code = unit.main.code[function.start : function.end]
    pairs = zip(kernel.parameters, site.arguments, strict=False)
    names = [strip_casts(argument.text)[0] for parameter, argument in pairs if "*" in parameter.type]

    def is_allocation(name: str) -> bool:
        rest, count = re.subn(_ALLOCATION.format(name), "", code)
        return count > 0 and not re.search(_CHANGE.format(name), rest)

    is_plain = len(site.arguments) == len(kernel.parameters) and all(map(str.isidentifier, names))
    return is_plain and len(set(names)) == len(names) and all(map(is_allocation, names))


def is_restricted(draft: KernelDraft, pointer: str) -> bool:
    header = draft.kernel[: draft.body.block.start_byte]
    return bool(re.search(rf"__restrict(__)?\s+(const\s+)?{re.escape(pointer)}\b", header))


def is_unaliased(draft: KernelDraft, pointer: str) -> bool:
    """Whether it is a parameter whose memory no other parameter reaches."""
    return is_restricted(draft, pointer) or bool(draft.has_own_buffers and draft.body.pointee(pointer))


def restrict_pointers(draft: KernelDraft, _choice: str) -> KernelDraft | None:
    """Lets the compiler move loads above stores, and keep what it has loaded."""
    body = draft.body
    parameters = [
        each
        for each in descendants(body.block.parent or body.block, "parameter_declaration")
        if each.end_byte < body.block.start_byte and field_of(each, "declarator").startswith("*")
    ]
    names = [
        name
        for each in parameters
        if not re.search(r"restrict|volatile", text_of(each), re.IGNORECASE)
        for name in list(descendants(each, "identifier"))[:1]
    ]
    # Blocks that talk through memory count on loads that the compiler could then leave out.
    if len(parameters) < 2 or not names or re.search(r"__threadfence|this_grid", draft.kernel + draft.helpers):
        return None
    return draft.edited(*((each.start_byte, each.start_byte, "__restrict__ ") for each in names))
