"""The launch that a probed statement makes, in terms of its function's variables.

A number that is merely passed on keeps the host's expression. Any other is asked of the recorder at each shape.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import isfinite
from typing import NamedTuple

from kopt_daemon.core.build import Binary, Program
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.element import Element
from kopt_daemon.core.expression import Number
from kopt_daemon.core.plan import UNKNOWN_OPT_IN, LauncherCall
from kopt_daemon.devices.values import decode
from kopt_daemon.source.declarations.signature import Field, Signature
from kopt_daemon.source.declarations.symbols import members_of
from kopt_daemon.source.host.cut import HostInput
from kopt_daemon.source.host.names import HostMemset
from kopt_daemon.source.host.scope import HostScope
from kopt_daemon.source.host.values import HostVariable
from kopt_daemon.source.launches.routes import HostLaunch, UnplannedError
from kopt_daemon.workload.launcher_probes import RESOURCES, ProbedLaunch, as_bytes
from kopt_daemon.workload.recording.device_file import device_file
from kopt_daemon.workload.recording.launcher_call import SeenLaunch

_RECORDED = re.compile(r"kopt::recorded<(\d+), (\d+)>")
_WORD = 8


class ProbedCall(NamedTuple):
    program: Program
    cut: int
    kernels: tuple[str, ...]
    """The symbols of all that the program defines."""
    launch: ProbedLaunch


class LaunchReader:
    """`inputs` are the cut's, in `scope`. Making one adds the statement's conditions and memsets to that."""

    def __init__(self, call: ProbedCall, inputs: Sequence[HostInput], scope: HostScope, place: str) -> None:
        self.call, self._probed, self._scope, self._place = call, call.launch, scope, place
        self._inputs = dict(enumerate(inputs, 1))
        self._pointers: dict[bytes, str] = {}
        scope.walks[0].guards += self._guards()
        scope.walks[0].memsets += self._memsets()

    def _guards(self) -> Iterator[str]:
        for index, low, high in self._probed.limits():
            if (given := self._inputs.get(index)) and self.is_number(given):
                bounds = {"==": low} if low == high else {">=": low, "<=": high}
                yield from (f"({given.expression}) {test} {at}" for test, at in bounds.items() if at is not None)

    def _memsets(self) -> Iterator[HostMemset]:
        first = len(self._probed.seen.launch.arguments) + 1
        for place in range(first, len(self._probed.seen.values), 3):
            yield HostMemset(self._pointer(place, 0), *(self._value(place + each, 0, _WORD) for each in (1, 2)))

    def is_number(self, given: HostInput) -> bool:
        return not given.is_pointer and ("decltype" in given.type or not members_of(self._scope.names.unit, given.type))

    def numbers(self) -> Iterator[tuple[int, HostInput]]:
        return (each for each in self._inputs.items() if self.is_number(each[1]))

    def _expression(self, read: Callable[[SeenLaunch], bytes], where: str, is_real: bool = False) -> str:
        own = read(self._probed.seen)
        moving, is_copy = self._probed.dependence(read, partial(as_bytes, size=len(own), is_real=is_real))
        if is_copy:
            return self._inputs[moving[0]].expression
        if not moving and not is_real:
            return str(int.from_bytes(own, "little", signed=True))
        if not moving and len(own) in (4, 8) and isfinite(value := decode(Element(f"f{8 * len(own)}"), own)):
            return repr(value)
        given = [self._inputs.get(index) for index in moving if index != RESOURCES]
        for each in given:
            if each is None or not (self.is_number(each) or each.is_pointer):
                what = (
                    f"`{self._scope.values.written(each.expression)}`" if each else "a function that kopt did not build"
                )
                raise UnplannedError(f"The launch at {self._place} depends on {what}.").advise_capture()
        read_inputs = (each.expression for each in given if each and self.is_number(each))
        return f"kopt::recorded<{where}>({', '.join(('kopt_out', *read_inputs))})"

    def _value(self, place: int, offset: int, size: int, is_real: bool = False) -> str:
        return self._expression(partial(_part, place, offset, size), f"{place}, {offset}", is_real)

    def _pointer(self, place: int, offset: int) -> str:
        """One that the statement allocates or offsets stands for a buffer of its own."""
        read = partial(_part, place, offset, _WORD)
        moving, is_copy = self._probed.dependence(read, partial(as_bytes, size=_WORD, is_real=False))
        if is_copy or not (moving or any(address := read(self._probed.seen))):
            return self._inputs[moving[0]].expression if is_copy else "nullptr"
        if (address := read(self._probed.seen)) not in self._pointers:
            self._pointers[address] = self._scope.names.add("workspace", "void*", "local", None).symbol
        return self._pointers[address]

    def configuration(self) -> tuple[str, ...]:
        def size(part: str, axis: int) -> str:
            return self._expression(lambda seen: as_bytes(getattr(seen.launch.geometry, part)[axis], 4, False), "0, 0")

        def whole(part: str) -> str:
            x, y, z = (size(part, axis) for axis in range(3))
            is_same = x.endswith(".x") and (y, z) == (f"{x[:-1]}y", f"{x[:-1]}z")
            return x[:-2] if is_same else x if y == z == "1" else f"dim3({x}, {y}, {z})"

        def shared(seen: SeenLaunch) -> bytes:
            """Attributes that vary make it a recorded number, which has the geometry asked for at each shape."""
            is_same = seen.launch.geometry.attributes == self._probed.seen.launch.geometry.attributes
            return as_bytes(seen.launch.geometry.shared_bytes if is_same else -1, _WORD, False)

        return whole("grid"), whole("block"), self._expression(shared, "0, 0")

    def opt_ins(self) -> tuple[str, ...]:
        size = self._value(len(self._probed.seen.launch.arguments), 0, _WORD)
        return () if size == "0" else (size, str(UNKNOWN_OPT_IN))

    def passed(self, signature: Signature) -> Iterator[tuple[str, str]]:
        for place, (parameter, data) in enumerate(zip(signature.parameters, self._probed.seen.values, strict=False)):
            if parameter.sort != "struct":
                yield parameter.name, self._field(parameter, place, len(data))
                continue
            made = partial(as_bytes, size=len(data), is_real=False)
            moving, is_copy = self._probed.dependence(partial(_part, place, 0, len(data)), made)
            whole = self._inputs[moving[0]] if is_copy and not self.is_number(self._inputs[moving[0]]) else None
            for field in parameter.fields:
                member = whole and self._scope.names.translate(
                    f"{self._scope.values.written(whole.expression)}.{field.member}"
                )
                yield field.name, member or self._field(field, place, field.size)

    def _field(self, field: Field, place: int, size: int) -> str:
        if field.sort == "pointer":
            return self._pointer(place, field.offset)
        return self._value(place, field.offset, size, field.sort == "real")


def _part(place: int, offset: int, size: int, seen: SeenLaunch) -> bytes:
    return b"".join(seen.values[place : place + 1])[offset : offset + size]


@dataclass(frozen=True, kw_only=True)
class CalledLaunch(HostLaunch):
    reader: LaunchReader

    def recorded_arguments(self, signature: Signature) -> dict[str, str]:
        return dict(self.reader.passed(signature))

    def _needs_call(self, outputs: Mapping[str, str]) -> bool:
        is_branching = any(index in self.reader.call.launch.deciding for index, _ in self.reader.numbers())
        return is_branching or any(map(_RECORDED.search, (*self.configuration, *outputs.values())))

    def call_inputs(self, given: Collection[HostVariable], outputs: Mapping[str, str]) -> dict[str, str]:
        values, deciding = self.scope.values, self.reader.call.launch.deciding
        read = set(values.reads(" ".join((*self.configuration, *outputs.values()))))
        return {
            LauncherCall.input_name(index): each.expression
            for index, each in (self.reader.numbers() if self._needs_call(outputs) else ())
            if (read >= {*values.reads(each.expression)} or index in deciding)
            and not values.free([each.expression], given)
        }

    def behaviour(self, outputs: Mapping[str, str]) -> int | None:
        return self.reader.call.launch.behaviour if self._needs_call(outputs) else None

    def call(self, outputs: Mapping[str, str], signature: Signature, binary: Binary) -> LauncherCall | None:
        if not self._needs_call(outputs):
            return None
        program, cut, kernels, probed = self.reader.call
        elements = {f"argument.{each.name}": each.element for each in signature.passed if each.element}
        found = ((name, _RECORDED.match(text)) for name, text in outputs.items())
        symbol, card = probed.seen.launch.symbol, self.scope.names.card
        rows = device_file(card, [(binary.ptx, binary.log)]).replace(f"\n{binary.entry} ", f"\n{symbol} ")
        return LauncherCall(
            text=program.text,
            flags=program.flags,
            device=assumed_kernels(card, kernels) + rows.partition("\n")[2],
            kernels=kernels,
            cut=cut,
            symbol=symbol,
            inputs=probed.inputs,
            results=tuple((name, int(at[1]), int(at[2]), elements.get(name, Element.I64)) for name, at in found if at),
        )


def assumed_kernels(card: DeviceFacts, symbols: Sequence[str], is_heavy: bool = False) -> str:
    """The recorder's file for kernels that are not compiled yet. Two differ in all that a query could report."""
    resources: Sequence[Number] = (128, 20_000, 64, 384) if is_heavy else (32, 0, 0, 1024)
    return device_file(card, ()) + "".join(f"{name} {' '.join(map(str, resources))} 0\n" for name in symbols)
