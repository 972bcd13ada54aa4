"""Finds and sets the macros, constants and template arguments that are worth tuning."""

import re

from kopt_daemon.model.plan import Tunable
from kopt_daemon.model.source import Kernel, Source
from kopt_daemon.optimize.tuner.body import apply_edits, mentions
from kopt_daemon.source.kernels import find_kernels

_MACRO = r"(?m)^[ \t]*#[ \t]*define[ \t]+(?P<name>{name})[ \t]+\(?(?P<value>{value})\)?[ \t]*(?=//|/\*|\r?$)"
_CONSTANT = r"\b(?:const|constexpr|enum)\b[^;()]*?\b(?P<name>{name})\s*=\s*(?P<value>{value})\s*(?=[;,}}])"
_DEFAULT = r"\btemplate\s*<[^>]*?\b(?P<name>{name})\s*=\s*(?P<value>{value})\s*(?=[,>])"
_SOUNDS_TUNABLE = re.compile(
    r"tile|block|thread|warps(?!ize)|unroll|items|coarse|chunk|stages|per_?(thread|block|warp)|^k?[BTW][MNK]$",
    re.IGNORECASE,
)
_SOUNDS_FIXED = re.compile(r"warp|rad|halo", re.IGNORECASE)
_LARGEST = 1024


def discover_constants(source: Source, kernel: Kernel, device_code: str) -> tuple[Tunable, ...]:
    """Powers of two that size the work's division. Others, such as an iteration count, may change the result
    by less than a tolerance, so they are tuned only when declared."""
    others = [
        source.text[other.span.start : other.span.end]
        for other in find_kernels(source, kernel.project)
        if other.span != kernel.span
    ]
    shared = " ".join(re.findall(r"__shared__[^;]*|__launch_bounds__\([^)]*", device_code))
    assigned = re.findall(r"#\s*define\s+(\w+)|(\w+)\s*=\s*\d+", source.text)
    names = [parameter.name for parameter in kernel.template_parameters] + [a or b for a, b in assigned]
    tunables = []
    for name in dict.fromkeys(names):
        plausible = _SOUNDS_TUNABLE.search(name) or (mentions(shared, name) and not _SOUNDS_FIXED.search(name))
        if not plausible or not mentions(device_code, name) or any(mentions(text, name) for text in others):
            continue
        current = current_value(source.text, kernel, name) or ""
        if current.isdecimal() and (value := int(current)).bit_count() == 1:
            values = (value // 2, value * 2, value // 4, value * 4)
            tunables.append(Tunable(name=name, values=tuple(str(v) for v in values if 1 <= v <= _LARGEST)))
    return tuple(tunables)


def current_value(text: str, kernel: Kernel, name: str) -> str | None:
    spans = _value_spans(text, kernel, name)
    return text[slice(*spans[0])] if spans else None


def set_constants(text: str, kernel: Kernel, values: dict[str, str]) -> str:
    edits = [(*span, value) for name, value in values.items() for span in _value_spans(text, kernel, name)]
    return apply_edits(text, edits)


def _value_spans(text: str, kernel: Kernel, name: str) -> list[tuple[int, int]]:
    """Where the name gets its value: at each launch for a template argument, otherwise at its definition."""
    parameters = [parameter.name for parameter in kernel.template_parameters]
    if name in parameters:
        earlier = r"[^,<>;]+," * parameters.index(name)
        launch = rf"\b{kernel.name}\s*<{earlier}\s*(\d+|true|false)\s*(?=[,>])"
        if arguments := [match.span(1) for match in re.finditer(launch, text)]:
            return arguments
    patterns = (_DEFAULT,) if name in parameters else (_MACRO, _CONSTANT)
    found = [
        match.span("value")
        for pattern in patterns
        for match in re.finditer(pattern.format(name=re.escape(name), value=r"\w+"), text)
    ]
    # A kernel's own constant hides the file's, and its launcher's copy of it is out of reach.
    return [span for span in found if kernel.span.start <= span[0] < kernel.span.end] or found[:1]
