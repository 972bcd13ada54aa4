"""Writes the C++ that lets the compiler evaluate a launch: one entry for its arithmetic, one for its types."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.core.plan import Launcher
from kopt_daemon.source.host.elsewhere import defined_elsewhere, device_words, undefined_calls, visible_functions
from kopt_daemon.source.host.names import Names
from kopt_daemon.source.host.values import SYMBOL, HostVariable, Values
from kopt_daemon.source.launches.routes import HostLaunch
from kopt_daemon.source.text.brackets import split_list
from kopt_daemon.source.text.tokens import joined

LAUNCH_ENTRY = "kopt_launch"
TYPES_ENTRY = "kopt_types"
_NAMESPACE = "kopt_host"


@cache
def launcher_support() -> str:
    """It goes ahead of the slice, where none of the user's macros can reach it."""
    return Path(__file__).with_name("launcher.cuh").read_text(encoding="utf-8")


def types_entry(described: Sequence[tuple[str, str]]) -> str:
    """`described` holds each type with its offset, both as C++."""
    return _entry(TYPES_ENTRY, [], [f"kopt::store_type<{type}>(kopt_out, {offset});" for type, offset in described])


def constant_entry(geometry: LaunchConfig) -> str:
    parts = f"dim3{geometry.grid}, dim3{geometry.block}, {geometry.shared_bytes}"
    return _entry(LAUNCH_ENTRY, [], [f"kopt::store_geometry(kopt_out, {parts});"])


def launch_entry(
    launch: HostLaunch, given: Collection[HostVariable], outputs: Sequence[str]
) -> tuple[list[HostVariable], str]:
    """Those of the `given` variables that the entry takes, in order, and its text."""
    names = launch.scope.names
    variables = names.values.reach([*launch.configuration, *outputs], given)
    inputs = [each for each in variables if each in given]
    lines = [_definition(each, inputs) for each in variables]
    lines.append(f"kopt::store_geometry(kopt_out, {', '.join(launch.configuration)});")
    lines += [f"kopt::store_result(kopt_out, {output});" for output in outputs]
    # Numbering in order of use keeps the text, and so the fingerprint, free of unrelated host code.
    numbered = {each.symbol: f"kopt_value{index}" for index, each in enumerate(variables)}
    lines = [SYMBOL.sub(lambda symbol: numbered[symbol[0]], line) for line in lines]
    entry = _entry(LAUNCH_ENTRY, [f"long long kopt_input{index}" for index in range(len(inputs))], lines)
    # The kernel's slice brings the helper functions of its own file only.
    helpers = _helpers(names, lines, set()) if launch.foreign else []
    called = undefined_calls(names.unit, " ".join(lines))
    # NVRTC takes a bare function for device code, but nvcc, which some slices need, does not.
    elsewhere = [f"__host__ __device__ {text}" for name in called if (text := defined_elsewhere(names.unit, name))]
    scope = (*names.scope, _NAMESPACE)
    opening = [*["#include <math.h>"] * bool(elsewhere), *(f"namespace {name} {{" for name in scope)]
    return inputs, "\n".join((*opening, *elsewhere, *helpers, entry, "}" * len(scope)))


def given_variables(stated: Launcher, values: Values) -> list[HostVariable]:
    """A candidate's variables that stand for the original's inputs. Those that kopt gave a value get it here too."""
    pins, keys = dict(stated.pins), dict(stated.inputs)
    for variable in values.variables.values():
        if variable.key in pins and variable.value is None:
            variable.pin(pins[variable.key])
    inputs = [each for each in values.variables.values() if each.key in keys]
    for each in inputs:
        is_open = each.is_typical and not each.query and each.key in dict(stated.block_sizes)
        if is_open and str(values.constant(each.symbol)) != keys[each.key]:
            raise InputError(f"It changes the default of `{each.name}`, which the program may replace. Keep it.")
    return inputs


class LauncherEntry(NamedTuple):
    scope: tuple[str, ...]
    helpers: str
    definitions: list[str]
    configuration: list[str]
    outputs: list[str]


def read_entry(text: str) -> LauncherEntry:
    """The parts of what `launch_entry` wrote."""
    opening, _, rest = text.partition(f"namespace {_NAMESPACE} {{\n")
    helpers, _, body = rest.partition(f'extern "C" __global__ void {LAUNCH_ENTRY}(')
    definitions, _, stores = body.partition("{\n")[2].partition("kopt::store_geometry(kopt_out, ")
    geometry, *outputs = (each.rpartition(");")[0] for each in stores.split("kopt::store_result(kopt_out, "))
    scope = tuple(re.findall(r"namespace (\S*) {", opening))
    lines = [line.strip() for line in re.split(r"(?<=;)\n(?=const )", definitions) if line.strip()]
    return LauncherEntry(scope, helpers.strip(), lines, split_list(geometry), outputs)


def _definition(variable: HostVariable, inputs: Sequence[HostVariable]) -> str:
    value = f"kopt_input{inputs.index(variable)}" if variable in inputs else variable.value
    return f"const {variable.type} {variable.symbol} = {value};"


def _entry(name: str, parameters: list[str], lines: list[str]) -> str:
    opening = f'extern "C" __global__ void {name}({", ".join(["long long* kopt_out", *parameters])}) {{'
    return "\n".join((opening, *lines, "}"))


def _helpers(names: Names, texts: Iterable[str], taken: set[str]) -> list[str]:
    helpers = []
    for name in sorted(set(re.findall(r"(\w+) ?[(<]", " ".join(texts))) - taken):
        taken.add(name)
        for file, declaration in visible_functions(names.unit, name):
            if declaration.declarator.has_body:
                text = joined(device_words(file, declaration))
                helpers += [*_helpers(names, [text], taken), text]
    return helpers
