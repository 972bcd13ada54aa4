"""Reads launches that are calls of the runtime: cudaLaunchKernel, cudaLaunchCooperativeKernel, cudaLaunchKernelEx.

Each stands in a copy of the file in which it is written with `<<<...>>>`, as the other indirect launches do.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.host.scope import function_at
from kopt_daemon.source.launches.sites import LaunchSite, find_launch_sites
from kopt_daemon.source.preprocessing.unit import Unit, recent_unit
from kopt_daemon.source.text.brackets import call_arguments, closing, split_list, strip_casts
from kopt_daemon.source.text.lines import Replacement, apply_replacements
from kopt_daemon.source.text.tokens import identifiers, is_identifier

_CALL = re.compile(r"\bcu(?:da)?Launch(?:Cooperative)?Kernel\w*\s*(?:<[^;()]*>\s*)?\(")
_COOPERATIVE = re.compile(r"LaunchCooperativeKernel|LaunchAttributeCooperative|LAUNCH_ATTRIBUTE_COOPERATIVE")
CLUSTER_ATTRIBUTE = re.compile(r"LaunchAttribute\w*ClusterDimension|LAUNCH_ATTRIBUTE_\w*CLUSTER_DIMENSION")
_FIELDS = {"gridDim": "dim3", "blockDim": "dim3", "dynamicSmemBytes": "size_t", "stream": "cudaStream_t"}
_VALUE = r"\s*=(?!=)\s*([^;]*);"


class RuntimeCall(NamedTuple):
    start: int
    opening: int
    """Of its parenthesis."""
    function_start: int
    is_cooperative: bool
    has_cluster: bool


def runtime_calls(unit: Unit, kernel: Kernel) -> Iterator[RuntimeCall]:
    """Those that name the kernel."""
    code = unit.main.code
    for found in _CALL.finditer(code):
        if kernel.name not in identifiers(code[found.end() : closing(code, found.end() - 1)]):
            continue
        function = function_at(unit, found.start())
        first, setting = function.start if function else found.start(), found[0]
        if "Ex" in found[0]:
            # With no attribute in the function, another one may have filled the configuration in.
            around = code[first : found.start()]
            setting = re.sub(r"\w*LaunchCooperativeKernel", "", around if "numAttrs" in around else code)
        attributes = (bool(each.search(setting)) for each in (_COOPERATIVE, CLUSTER_ATTRIBUTE))
        yield RuntimeCall(found.start(), found.end() - 1, first, *attributes)


def launches_by_calls(source: Source, kernel: Kernel, instance: str) -> Iterator[LaunchSite]:
    """`instance` is a pattern for the kernel's instances, whose first group is the name."""
    unit = recent_unit(source, kernel.project)
    code = unit.main.code
    for call in runtime_calls(unit, kernel):
        arguments, name = call_arguments(code, call.opening), code[call.start : call.opening]
        is_configured = name.startswith("cudaLaunchKernelEx") and "ExC" not in name
        if len(arguments) < (2 if is_configured else 4) or not name.startswith("cuda"):
            continue
        launched = re.fullmatch(instance, _address(arguments[is_configured]))
        read = _configured(code, call, arguments) if is_configured else _plain(code, call, arguments)
        if not launched or not read or (cluster := _cluster(code, call)) is None:
            continue
        configuration, passed, edits = read
        end = closing(code, call.opening) + 1
        text = " ".join(f"{launched[1]}<<<{', '.join(configuration)}>>>({', '.join(passed)})".split())
        edits.append((call.start, end, text + "\n" * code.count("\n", call.start, end)))
        copy = source.edited(apply_replacements(source.text, edits))
        start = call.start + sum(len(new) - (last - first) for first, last, new in edits[:-1])
        sites = (each for each in find_launch_sites(copy, kernel) if each.span.start == start)
        yield from (replace(each, cluster=cluster, cooperative=call.is_cooperative) for each in sites)


_Read = tuple[list[str], list[str], list[Replacement]]
"""The configuration, the kernel's arguments, and the edits ahead of the call that those need."""


def _address(text: str) -> str:
    return strip_casts(re.sub(r"^\s*\(\s*(?:const\s+)?void\s*\*\s*\)", "", text))[0]


def _plain(code: str, call: RuntimeCall, arguments: list[str]) -> _Read | None:
    """The arguments are an array of addresses, which the function sets only where it declares it."""
    array, before = strip_casts(arguments[3])[0], code[call.function_start : call.start]
    if not is_identifier(array) or re.search(rf"[;{{}})]\s*{array}\s*\[[^\]]*\]\s*=", before):
        return None
    lists = re.findall(rf"\*\s*{array}\s*\[[^\]]*\]\s*=?\s*\{{([^;]*)\}}\s*;", before)
    addresses = [_address(each) for each in split_list(lists[-1]) if each.strip()] if lists else []
    if not lists or not all(each.startswith("&") for each in addresses):
        return None
    return [*arguments[1:3], *arguments[4:]], [each[1:] for each in addresses], []


def _configured(code: str, call: RuntimeCall, arguments: list[str]) -> _Read | None:
    """Each field of the configuration is set once, in its initializer or by a statement, which becomes a variable."""
    name, first = arguments[0].removeprefix("&").strip(), call.function_start
    if not is_identifier(name):
        return None
    declared = re.compile(rf"\bcudaLaunchConfig_t\s+{name}\s*(?:=?\s*\{{([^;]*)\}}\s*)?;")
    if not (found := declared.search(code, first, call.start)) or "." in (found[1] or "").lstrip()[:1]:
        return None
    if re.search(rf"&\s*{name}\b|[(,]\s*{name}\s*[,)]", code[found.end() : call.start]):
        return None
    values, edits = dict(zip(_FIELDS, filter(str.strip, split_list(found[1] or "")), strict=False)), []
    for field, type in _FIELDS.items():
        uses = list(re.compile(rf"\b{name}\s*\.\s*{field}\b").finditer(code, found.end(), call.start))
        if not uses:
            continue
        between = code[uses[0].start() : call.start]
        is_statement = code[: uses[0].start()].rstrip()[-1] in ";{}" and between.count("}") <= between.count("{")
        if len(uses) > 1 or not (is_statement and re.compile(_VALUE).match(code, uses[0].end())):
            return None
        values[field] = f"{name}_{field}"
        edits.append((uses[0].start(), uses[0].end(), f"{type} {values[field]}"))
    if values.get("gridDim", "0").strip() == "0" or "blockDim" not in values:
        return None
    return [values.get(field, "0") for field in _FIELDS], arguments[2:], sorted(edits)


def _cluster(code: str, call: RuntimeCall) -> tuple[str, ...] | None:
    """None unless the function sets each axis once."""
    if not call.has_cluster:
        return ()
    before = code[call.function_start : call.start]
    sizes = [re.findall(rf"\bclusterDim\s*\.\s*{axis}{_VALUE}", before) for axis in "xyz"]
    if len(listed := re.findall(r"\bclusterDim\s*=\s*\{([^;]*)\}\s*;", before)) == 1 and not any(sizes):
        sizes = [[each] for each in split_list(listed[0])]
    is_plain = len(sizes) == 3 and all(len(each) == 1 and "=" not in each[0] for each in sizes)
    return tuple(each[0] for each in sizes) if is_plain else None
