"""Runs one thread of a small kernel exactly, to learn the values of C++ expressions that the compiler translated."""

import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NoReturn

import numpy as np

from kopt_daemon.core.errors import InputError
from kopt_daemon.ptx.dependence import Dependence
from kopt_daemon.ptx.machine import (
    LOCAL,
    PARAMETERS,
    AddressSpace,
    Code,
    Machine,
    Step,
    Storage,
    base_of,
    lay_out,
)
from kopt_daemon.ptx.sites import AccessSite
from kopt_daemon.ptx.steps import assemble, reader, value_step
from kopt_daemon.ptx.syntax import flatten, parse_module
from kopt_daemon.ptx.values import I64, TYPES, Lanes, Type

_BUDGET = 200_000
_OUTPUT_BYTES = 1 << 15


class EvaluationError(InputError):
    """The code has no value for these arguments."""


class StepLimitError(EvaluationError):
    """The code would take too long to interpret."""


def evaluate_entry(ptx: str, entry: str, arguments: Sequence[int]) -> list[int]:
    """The words that `entry(long long* out, long long...)` leaves in `out`, up to the last that it stores."""
    return list(_evaluate(_alone(ptx, entry), entry, tuple(arguments)))


@lru_cache(maxsize=64)
def _alone(ptx: str, entry: str) -> str:
    """The entry with no line numbers, if it needs nothing else. Its results then outlast an edit of the kernel."""
    module, header = parse_module(ptx), re.search(rf"\.entry\s+{re.escape(entry)}\s*\([^)]*\)", ptx)
    if header is None or entry not in module.functions:
        return ptx
    text = re.sub(r"\.loc\s.*", "", module.functions[entry].text)
    named = {*re.findall(r"[\w$]+", text)}
    return f"{header[0]}{{{text}}}" if named.isdisjoint({*module.variables, *module.functions}) else ptx


@lru_cache(maxsize=1024)
def _evaluate(ptx: str, entry: str, arguments: tuple[int, ...]) -> tuple[int, ...]:
    layout, blocks = _compile(ptx, entry)
    thread = _Thread(layout, arguments)
    if not thread.run(blocks, _BUDGET):
        raise StepLimitError(f"a loop was still running after {_BUDGET:,} steps")
    return tuple(thread.storage[layout.first_buffer].data[: thread.stored].view(I64).tolist())


@lru_cache(maxsize=64)
def _compile(ptx: str, entry: str) -> tuple[AddressSpace, list[Code]]:
    module = parse_module(ptx)
    if entry not in module.functions:
        raise EvaluationError(f"the compiler's output has no function {entry}")
    graph = Dependence(flatten(module, entry))
    layout = lay_out(graph.kernel)
    return layout, assemble(graph, layout, range(len(graph.block_of)), partial(_strict, graph, layout))


def _strict(graph: Dependence, layout: AddressSpace, index: int) -> Step:
    instruction = graph.kernel.instructions[index]
    step = value_step(graph, index, layout)

    def refuse(machine: Machine) -> NoReturn:
        raise EvaluationError(f"`{'.'.join((instruction.opcode, *instruction.modifiers))}` needs a GPU to evaluate")

    if step is None:
        return refuse
    if instruction.opcode not in ("div", "rem") or instruction.modifiers[-1][0] == "f":
        return step
    divisor = reader(instruction.operands[2].names[0], TYPES[instruction.modifiers[-1]], layout)

    def divide(machine: Machine) -> None:
        if divisor(machine) == 0:
            raise EvaluationError("division by zero")
        step(machine)

    return divide


class _Thread(Machine):
    def __init__(self, layout: AddressSpace, arguments: tuple[int, ...]) -> None:
        self.output = base_of(layout.first_buffer)
        self.stored = 0
        words = b"".join((word % 2**64).to_bytes(8, "little") for word in (self.output, *arguments))
        if len(words) != layout.sizes[PARAMETERS]:
            raise EvaluationError(f"expected {layout.sizes[PARAMETERS] // 8 - 1} arguments, not {len(arguments)}")
        storage = {region: Storage(variable.size, variable.contents) for region, variable in layout.variables.items()}
        storage[PARAMETERS], storage[LOCAL] = Storage(len(words), words), Storage(layout.sizes[LOCAL])
        storage[layout.first_buffer] = Storage(_OUTPUT_BYTES)
        sizes = {f"%{name}.{axis}": np.int32(1) for name in ("ntid", "nctaid") for axis in "xyz"}
        super().__init__({**sizes, "WARP_SZ": np.int32(32)}, storage, 1)

    def observe(self, site: AccessSite, base: Lanes) -> None:
        end = int(base) + site.offset + site.width - self.output
        if site.kind == "store" and self.stored < end <= _OUTPUT_BYTES:
            self.stored = end

    def guess(self, site: AccessSite, region: int, kind: Type, offset: Lanes) -> Lanes:
        raise EvaluationError("it reads memory whose contents are not known")

    def stop(self, index: int) -> None:
        raise EvaluationError("it fails an assertion, recurses too deeply or calls a function that has no definition")
