"""Matches a captured launch to its kernel in the source, and decodes its arguments."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kopt_daemon.core.build import Binary
from kopt_daemon.core.element import Element
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.plan import Scalar, Slot, StructSlots
from kopt_daemon.core.source import Source
from kopt_daemon.devices.values import decode
from kopt_daemon.source.annotations.parser import read_annotations
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.kernels import counterpart
from kopt_daemon.source.declarations.signature import POINTER_BYTES, Field, Signature
from kopt_daemon.source.declarations.symbols import declarations_of
from kopt_daemon.source.launches.launcher import constant_entry
from kopt_daemon.source.launches.routes import UnplannedError
from kopt_daemon.source.text.files import read_source
from kopt_daemon.source.text.tokens import identifiers
from kopt_daemon.workload.capture.demangle import DemangledName, demangle
from kopt_daemon.workload.capture.store import (
    CapturedBuffer,
    CapturedLaunch,
    CapturedTexture,
    CapturedVariable,
    Saved,
    Stored,
)
from kopt_daemon.workload.capture.stored_pointers import member_at
from kopt_daemon.workload.planning import KernelCompiler, KernelError, LauncherError, stored_types
from kopt_daemon.workload.routes import routes_to
from kopt_daemon.workload.untyped import with_elements

_WIDE_LOAD = re.compile(r"\bld\.(?!param|local|shared)[\w.]*[bu]64\b")
_STAND_INS = {"c10::Half": "__half", "c10::BFloat16": "__nv_bfloat16"}
"""What a slice has in place of PyTorch's types."""


@dataclass(frozen=True)
class KernelMatch:
    stored: Stored
    launch: CapturedLaunch
    others: tuple[CapturedLaunch, ...]
    variables: dict[str, CapturedVariable]
    """Those that the kernel uses, by their names in C++."""
    names: tuple[str, ...]
    signature: Signature
    entry: str
    """Stores the captured geometry."""
    binary: Binary

    @property
    def command(self) -> str:
        return self.stored.name

    def path_of(self, saved: Saved) -> str | None:
        return saved.file and str(self.stored.path / Path(saved.file).name)

    def predates(self, target: KernelCompiler) -> bool:
        """Whether the kernel's file was saved after the capture, or its launches differ from the saved ones."""
        try:
            if Path(target.source.path).stat().st_mtime > self.stored.capture.started:
                return True
            saved = target.source.edited(read_source(Path(target.source.path)).text)
            return saved != target.source and _launch_code(saved, target) != _launch_code(target.source, target)
        except (OSError, InputError):
            return True


def _launch_code(source: Source, target: KernelCompiler) -> list[str]:
    """What each launch computes, in the host's own names."""
    if (kernel := counterpart(target.kernel, source)) is None:
        return []
    annotations, code = read_annotations(source, kernel), []
    for route in routes_to(source, kernel, annotations, target.card):
        with suppress(UnplannedError):
            launch = route.follow(annotations, target.card)
            texts = [*launch.configuration, *map(launch.scope.names.translate, launch.arguments)]
            texts += [each.value for each in launch.scope.values.reach(texts) if each.value]
            code.append(launch.scope.values.written("; ".join([launch.instance, *texts])))
    return code


def match_kernel(target: KernelCompiler, captures: Sequence[Stored], limit: int) -> list[KernelMatch]:
    """The kernel's instances in the first capture that has any, the most GPU time first."""
    for stored in captures:
        if found := list(islice(_matches_in(stored, target), limit)):
            return found
    return []


def _matches_in(stored: Stored, target: KernelCompiler) -> Iterator[KernelMatch]:
    kernel = target.kernel
    for captured in stored.capture.kernels:
        launch, declaration = captured.launch, demangle(captured.symbol)
        name = kernel.name if declaration.parameters is None else kernel.qualified_name
        if not launch or declaration.name != name or len(launch.arguments) != len(kernel.parameters):
            continue
        instance = kernel.qualified_name + declaration.instance.removeprefix(name)
        try:
            match = compiled_match(stored, captured.recorded, instance, target)
        except (KernelError, LauncherError):
            continue  # Another kernel's instance, or the kernel does not compile, which inference will report.
        sizes = [POINTER_BYTES if each.sort == "pointer" else each.size for each in match.signature.parameters]
        has_types = _parameters(demangle(match.binary.entry)) == _parameters(declaration)
        if has_types and sizes == [len(argument.data) for argument in launch.arguments]:
            yield match


def _parameters(declaration: DemangledName) -> str:
    text = re.sub("|".join(_STAND_INS), lambda name: _STAND_INS[name[0]], declaration.parameters or "")
    return text.replace(" ", "")


def compiled_match(
    stored: Stored, launches: Sequence[CapturedLaunch], instance: str, target: KernelCompiler
) -> KernelMatch:
    """For the first of an instance's launches."""
    launch, *others = launches
    variables = dict(_used_variables(launch, instance, target))
    names, entry = (instance, *variables), constant_entry(launch.geometry)
    signature = target.signature(names)
    binary = target.compile(names, signature.probe(), entry)
    signature = _with_floats_behind_void(signature.resolved(stored_types(binary.ptx)), binary)
    return KernelMatch(stored, launch, tuple(others), variables, names, signature, entry, binary)


def _with_floats_behind_void(signature: Signature, binary: Binary) -> Signature:
    """A `void*` through which the kernel uses floats points to those, unless it may load pointers too."""
    if _WIDE_LOAD.search(binary.ptx) or all(each.size for each in signature.parameters if each.depth):
        return signature
    pairs = zip(signature.parameters, with_elements(signature, binary, ()).parameters, strict=True)
    chosen = (typed if not own.size and typed.element and typed.element.is_float else own for own, typed in pairs)
    return replace(signature, parameters=tuple(chosen))


def _used_variables(
    launch: CapturedLaunch, instance: str, target: KernelCompiler
) -> Iterator[tuple[str, CapturedVariable]]:
    """A `const` one holds what its initializer says."""
    used = identifiers(target.slice([instance]).text) if launch.variables else frozenset()
    for variable in launch.variables:
        name = demangle(variable.symbol).instance
        short = name.rpartition("::")[2]
        for file, each in declarations_of(target.unit, short) if short in used else ():
            declared = file.code[each.start : each.end].partition("=")[0]
            is_open = "*" in declared or not re.search(r"\bconst(expr)?\b", declared)
            if each.kind is DeclarationKind.VARIABLE and "::".join((*each.scope, short)) == name and is_open:
                yield name, variable


_WORD = 4
_FREE = (Element.F32, Element.F64)


class Pointed(NamedTuple):
    field: Field | None
    """None inside a struct whose fields kopt cannot name."""
    memory: CapturedBuffer


class DecodedArguments:
    def __init__(self, signature: Signature, launch: CapturedLaunch) -> None:
        self.geometry, self._memory = launch.geometry, {buffer.address: buffer for buffer in launch.buffers}
        for each in launch.buffers:  # As in `kernel(begin, end)`.
            end = each.address + each.reach
            self._memory.setdefault(end, CapturedBuffer(address=end, base=each.base, reach=0))
        self._objects = {(each.handle, each.is_surface): each for each in launch.textures}
        self._names: dict[object, str] = {}
        self.textures: dict[str, CapturedTexture] = {}
        self.buffers: dict[str, Pointed] = {}
        self.scalars: list[Scalar] = []
        self.notes = ["Its contents are from after its CUDA graph's first run."] * launch.after_graph
        self.numbers: dict[str, float] = {}
        self.pointers: dict[str, str | None] = {}
        """The buffer that each parameter or field points to."""
        pairs = zip(signature.parameters, launch.arguments, strict=True)
        self.slots = tuple(self._argument(field, argument.data) for field, argument in pairs)

    @property
    def integers(self) -> dict[str, int]:
        return {name: value for name, value in self.numbers.items() if isinstance(value, int)}

    def _argument(self, field: Field, data: bytes) -> Slot | StructSlots:
        if field.sort == "pointer":
            address = int.from_bytes(data, "little")
            if field.handle:
                return self._texture(field, address)
            if address and address not in self._memory:
                self.notes.append(f"`{field.name}` pointed outside any CUDA allocation, so kopt passes null.")
            return self._pointer(field.name, field, address, 0)
        if field.sort == "struct" or field.element is None:
            return StructSlots(size=len(data), fields=tuple(self._members(field, data)))
        value = self.numbers[field.name] = decode(field.element, data)
        if field.element.is_float:
            return self._scalar(field, field.element, value) if math.isfinite(value) else _raw(field.name, data, 0)
        return Slot(name=field.name, element=field.element, value=str(value))

    def _scalar(self, field: Field, element: Element, value: float) -> Slot:
        self.scalars.append(Scalar(name=field.name, element=element, default=value))
        return Slot(name=field.name, element=element, value=field.name, offset=field.offset)

    def _pointer(self, name: str, field: Field | None, address: int, offset: int) -> Slot:
        if memory := self._memory.get(address):
            self.buffers.setdefault(self._names.setdefault(address, name), Pointed(field, memory))
        self.pointers[name] = self._names.get(address)
        return Slot(name=name, element=None, value=self.pointers[name], offset=offset)

    def _texture(self, field: Field, handle: int) -> Slot:
        if captured := self._objects.get(key := (handle, field.handle == "surface")):
            self.textures.setdefault(self._names.setdefault(key, field.name), captured)
        elif handle:
            raise UnplannedError(
                f"It does not show what `{field.name}` is. kopt replays no {field.handle} that has mipmaps, a resource "
                "view or a compressed format. Any other needs a real run."
            ).advise_capture()
        self.pointers[field.name] = self._names.get(key)
        return Slot(name=field.name, element=None, value=self.pointers[field.name], offset=field.offset)

    def _members(self, struct: Field, data: bytes) -> Iterator[Slot]:
        """Device addresses and numbers get slots of their own. All else is copied, so any layout will do."""
        for each in struct.fields:
            if each.sort == "pointer":
                self.pointers[each.name] = None
            elif each.element and each.sort != "struct":
                self.numbers[each.name] = decode(each.element, data[each.offset : each.offset + each.size])
        named, offset = {each.offset: each for each in struct.fields}, 0
        while offset < len(data):
            field, name = named.get(offset), f"{struct.name}.at{offset}"
            address, size = int.from_bytes(data[offset : offset + POINTER_BYTES], "little"), _WORD
            if field and field.handle:
                yield self._texture(field, address)
                size = POINTER_BYTES
            elif offset % POINTER_BYTES == 0 and address in self._memory:
                typed = member_at(struct, offset)
                yield self._pointer(typed.name if typed and typed.sort == "pointer" else name, typed, address, offset)
                size = POINTER_BYTES
            elif field and field.element in _FREE and math.isfinite(self.numbers.get(field.name, math.nan)):
                yield self._scalar(field, field.element, self.numbers[field.name])
                size = field.size
            elif field and field.size >= _WORD and field.name in self.integers:
                yield Slot(name=field.name, element=field.element, value=str(self.numbers[field.name]), offset=offset)
                size = field.size
            else:
                size = _WORD if offset + _WORD <= len(data) else 1
                yield _raw(name, data[offset : offset + size], offset)
            offset += size


def _raw(name: str, data: bytes, offset: int) -> Slot:
    value = int.from_bytes(data, "little")
    return Slot(name=name, element=Element(f"u{8 * len(data)}"), value=str(value), offset=offset)
