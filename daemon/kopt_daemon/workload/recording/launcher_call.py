"""Builds the statements that are cut out of an original's launchers, and calls them in the recorder."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from kopt_daemon.core.build import CompileFailure, HostCode, Program
from kopt_daemon.core.errors import InputError, UnavailableError
from kopt_daemon.core.expression import Number
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.core.plan import LauncherCall
from kopt_daemon.devices.values import decode
from kopt_daemon.source.host.elsewhere import defined_elsewhere, undefined_calls
from kopt_daemon.source.launches.recording import ENTRY
from kopt_daemon.source.preprocessing.unit import Unit
from kopt_daemon.source.slices.host_slice import host_slice, host_words, with_plain_calls, without_device_code
from kopt_daemon.source.text.tokens import join, tokens
from kopt_daemon.workload.recording.host_build import HostLibrary, build_host_code
from kopt_daemon.workload.recording.host_process import (
    CallKind,
    CallMode,
    HostProcess,
    HostTrace,
    MemoryCall,
    RecordedLaunch,
    recorded_calls,
)

_CUT_FILE = "kopt_cut"
"""In the compiler's messages, each cut is one line of this file."""
_NO_TRACE = HostTrace(False, 0, 0, frozenset(), frozenset(), ())
_HEADERS = {"function": "functional", "unique_ptr": "memory", "shared_ptr": "memory", "lock_guard": "mutex"}
_HEADERS |= {name: name for name in ("atomic", "map", "mutex", "optional", "set", "string_view", "unordered_map")}
"""For the parts of `std` that the precompiled header lacks."""


class CutLaunch(NamedTuple):
    scope: tuple[str, ...]
    text: str


def launcher_program(unit: Unit, kernel: str, cuts: Sequence[CutLaunch]) -> Program:
    """Its entry's first word chooses among the cuts. No edit of a kernel's body, or of layout, changes its text."""
    assert unit.project
    parts, cases = [], []
    for index, (scope, text) in enumerate(cuts):
        opened = "".join(f"namespace {name} {{ " for name in scope)
        function = f"void kopt_cut{index}(const long long* kopt_words) {{ do {{\n{text}\n}} while (0); }}"
        parts.append(f"{opened}{function}{'}' * len(scope)}")
        cases.append(f"case {index}: return {'::'.join((*filter(None, scope), f'kopt_cut{index}'))}(kopt_words + 3);")
    entry = f"{ENTRY}(const long long* kopt_words) {{ kopt_unknown = kopt_words[1]; switch (kopt_words[0]) {{"
    program = host_slice(
        unit.source, unit.project, [kernel], "\n".join((*parts, entry, *cases, "}}")), is_whole=False, is_original=True
    )
    return _for_host(program, unit)


@lru_cache(maxsize=16)
def _for_host(program: Program, unit: Unit) -> Program:
    words = with_plain_calls(without_device_code(host_words(program)))
    text = join([f"\n{word}\n" if word.is_directive else word for word in words])
    text = re.sub(r"void kopt_cut(\d+) ", lambda cut: f'\n#line {int(cut[1]) + 1} "{_CUT_FILE}"\n{cut[0]}', text)
    text = text.replace(join(tokens(ENTRY)), f'\n#line 1 "kopt"\n{ENTRY}')
    elsewhere = filter(None, (defined_elsewhere(unit, name) for name in undefined_calls(unit, text)))
    headers = sorted({_HEADERS[name] for name in re.findall(r"\bstd :: (\w+)", text) if name in _HEADERS})
    prelude = (Path(__file__).with_name("runtime") / "original_prelude.h").read_text("utf-8")
    lines = (*(f"#include <{name}>" for name in headers), prelude, text)
    text = "\n".join((*lines, *(each.replace("kopt::", "std::") for each in elsewhere)))
    return Program(text=text, names=(), flags=tuple(each for each in program.flags if each.startswith("--std")))


class CutError(InputError):
    """Its cause is a clause."""

    def __init__(self, failure: CompileFailure) -> None:
        super().__init__(f"g++ cannot build it alone ({(failure.text or failure.message)[:200]})")
        self.cuts = {int(line) - 1 for line in re.findall(rf"(?m)^{_CUT_FILE}:(\d+):", failure.log)}
        """Those at fault. None means that what they all need is."""


def launcher_library(program: Program) -> HostLibrary:
    """Raises `InputError`, with a clause."""
    library = build_host_code(HostCode(program=program, is_original=True))
    if isinstance(library, CompileFailure):
        raise CutError(library)
    return library


@lru_cache(maxsize=16)
def launcher_process(program: Program, device: str, kernels: tuple[str, ...]) -> HostProcess:
    library = launcher_library(program)
    return HostProcess(library, device, {name: library.functions[name] for name in kernels})


@dataclass(frozen=True)
class SeenLaunch:
    launch: RecordedLaunch
    memsets: tuple[MemoryCall, ...]
    """Those ahead of it."""

    @cached_property
    def values(self) -> tuple[bytes, ...]:
        """Its arguments, the shared memory that it has opted in to, and each memset's address, value and size."""
        words = (self.launch.opt_in, *(word for each in self.memsets for word in each.words))
        return (*self.launch.arguments, *(each.to_bytes(8, "little") for each in words))


class LauncherRun(NamedTuple):
    launches: dict[str, SeenLaunch]
    """Each kernel's first, by its symbol."""
    failure: str
    """A clause."""
    trace: HostTrace


def call_launcher(process: HostProcess, cut: int, inputs: Sequence[Number]) -> LauncherRun:
    """The first input is what a function returns that kopt did not build, and that takes no arguments."""
    reals = struct.unpack(f"{len(inputs)}q", struct.pack(f"{len(inputs)}d", *inputs))
    words = (word for pair in zip(map(int, inputs), reals, strict=True) for word in pair)
    launches, memsets, trace = dict[str, SeenLaunch](), list[MemoryCall](), _NO_TRACE
    try:
        trace = process.call(0, (cut, *words), CallMode.ORIGINAL)
        for call in recorded_calls(trace.calls):
            if isinstance(call, RecordedLaunch):
                launches.setdefault(call.symbol, SeenLaunch(call, tuple(memsets)))
                memsets = []  # That kernel may have written there.
            elif call.kind == CallKind.SET:
                memsets.append(call)
    except InputError as error:
        return LauncherRun({}, str(error), trace)
    return LauncherRun(launches, "", trace)


@lru_cache(maxsize=8192)
def recorded_launch(call: LauncherCall, inputs: tuple[Number, ...]) -> tuple[LaunchConfig, dict[str, Number]]:
    """The geometry, and the launcher's outputs that only the call gives. Raises `InputError` if it makes no launch."""
    program = Program(text=call.text, names=(), flags=call.flags)
    try:
        process = launcher_process(program, call.device, call.kernels)
    except InputError as error:
        raise UnavailableError(f"This machine cannot run the kernel's launcher: {error}.") from None
    run = call_launcher(process, call.cut, inputs)
    if (seen := run.launches.get(call.symbol)) is None:
        cause = f"At that shape the launcher does not start this kernel: {run.failure or 'it takes another way'}."
        raise InputError(cause, "Use another shape.")
    results = {
        name: decode(element, b"".join(seen.values[place : place + 1])[at:][: element.size].ljust(element.size, b"\0"))
        for name, place, at, element in call.results
    }
    return seen.launch.geometry, results
