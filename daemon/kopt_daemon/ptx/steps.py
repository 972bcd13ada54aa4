"""Turns instructions into functions that run them on a machine, and assembles a kernel's blocks from those."""

from collections.abc import Callable, Container

import numpy as np

from kopt_daemon.ptx import warp
from kopt_daemon.ptx.arithmetic import operation
from kopt_daemon.ptx.dependence import Dependence, running_order
from kopt_daemon.ptx.machine import (
    FIRST_VARIABLE,
    LOCAL,
    NOWHERE,
    PARAMETERS,
    REGION_BITS,
    SHARED,
    AddressSpace,
    Code,
    Machine,
    Step,
    base_of,
    region_of,
)
from kopt_daemon.ptx.sites import AccessSite, inputs_of, results_of
from kopt_daemon.ptx.syntax import Instruction
from kopt_daemon.ptx.values import (
    I32,
    I64,
    PREDICATE,
    SIGNED,
    TYPES,
    UNSIGNED,
    ZERO,
    Lanes,
    Type,
    cast,
    is_number,
    number,
    size_of,
    type_names,
)

Reader = Callable[[Machine], Lanes]

_SPACES = {"shared": SHARED, "local": LOCAL, "param": PARAMETERS, "const": NOWHERE}


def reader(name: str, kind: Type, layout: AddressSpace) -> Reader:
    if is_number(name) or name in layout.addresses:
        constant = number(str(layout.addresses.get(name, name)), kind)
        return lambda machine: constant
    if name[0] == "!":
        negated = reader(name[1:], kind, layout)
        return lambda machine: ~negated(machine)

    def read(machine: Machine) -> Lanes:
        value = machine.registers.get(name, ZERO)
        return value if value.dtype is kind else cast(value, kind)

    return read


def compute_step(instruction: Instruction, layout: AddressSpace) -> Step | None:
    """None for an instruction whose result is not modelled."""
    opcode, modifiers, results = instruction.opcode, instruction.modifiers, results_of(instruction)
    names = [name for operand in instruction.operands[1:] for name in operand.names]
    if opcode in ("shfl", "vote", "activemask"):
        return _warp_step(instruction, names, layout)
    if opcode == "mbarrier" and modifiers[0].endswith("_wait"):  # threads run in step, so all have arrived
        return lambda machine: machine.write(results[0], np.True_)
    if opcode == "isspacep":
        address, space = reader(names[0], I64, layout), _SPACES.get(modifiers[0].partition(":")[0])
        return lambda machine: machine.write(results[0], _is_in(space, region_of(address(machine))))
    if opcode == "mov" and len(names) + len(results) > 2:
        return _repack_step(results, names, size_of(modifiers[-1]), layout)
    if opcode == "cvta":
        shift = base_of(SHARED) * (-1 if "to" in modifiers else 1) * any("shared" in name for name in modifiers)
        opcode, modifiers, names = ("add", ("s64",), [names[0], str(shift)]) if shift else ("mov", ("s64",), names)
    found = operation(opcode, modifiers)
    if found is None or len(found.inputs) != len(names) or len(results) != 1:
        return None
    compute, result = found.compute, results[0]
    readers = [reader(name, kind, layout) for name, kind in zip(names, found.inputs, strict=True)]
    if len(readers) == 2:  # most instructions; spelling them out halves their cost
        first, second = readers
        return lambda machine: machine.write(result, compute(first(machine), second(machine)))
    return lambda machine: machine.write(result, compute(*[read(machine) for read in readers]))


def _is_in(space: int | None, region: Lanes) -> Lanes:
    return region >= FIRST_VARIABLE if space is None else region == space


def _repack_step(results: tuple[str, ...], names: list[str], size: int, layout: AddressSpace) -> Step | None:
    if size not in UNSIGNED:
        return None
    whole, part, piece = UNSIGNED[size], UNSIGNED[size // len(names)], UNSIGNED[size // len(results)]
    readers = [reader(name, part, layout) for name in names]

    def repack(machine: Machine) -> None:
        value = sum(whole.type(read(machine)) << place * part.itemsize * 8 for place, read in enumerate(readers))
        for place, result in enumerate(results):
            machine.write(result, piece.type(value >> place * piece.itemsize * 8))

    return repack


def _warp_step(instruction: Instruction, names: list[str], layout: AddressSpace) -> Step:
    results = results_of(instruction)
    mode = next((name for name in instruction.modifiers[:-1] if name != "sync"), "ballot")
    if instruction.opcode != "shfl":
        predicate = reader(names[0] if names else "1", PREDICATE, layout)
        return lambda machine: machine.write(
            results[0], warp.vote(mode, machine.lane_count, machine.active, predicate(machine))
        )
    readers = [reader(name, I32, layout) for name in names[:3]]

    def shuffle(machine: Machine) -> None:
        values = warp.shuffle(mode, machine.lane_count, *[read(machine) for read in readers])
        for result, value in zip(results, values, strict=False):
            machine.write(result, value)

    return shuffle


def checking_divisor(step: Step, index: int, instruction: Instruction, layout: AddressSpace) -> Step:
    """The step, which notes it if it is an integer division by a register that holds 0."""
    kind = TYPES.get(instruction.modifiers[-1]) if instruction.opcode in ("div", "rem") else None
    if kind is None or kind.kind == "f" or is_number(name := instruction.operands[-1].names[0]):
        return step
    divisor = reader(name, kind, layout)

    def checked(machine: Machine) -> None:
        is_zero = divisor(machine) == 0
        if is_zero.any() and (machine.active is None or (is_zero & machine.active).any()):
            machine.zero_divisions.add(index)
        step(machine)

    return checked


def zero_step(instruction: Instruction) -> Step:
    def zero(machine: Machine) -> None:
        for result in results_of(instruction):
            machine.write(result, np.False_)

    return zero


def observe_step(site: AccessSite, layout: AddressSpace) -> Step:
    converted = reader(site.base, I64, layout)

    def observe(machine: Machine) -> None:
        # Integers stay as they are, so that sites with one base register pass the very same array.
        value = machine.registers.get(site.base)
        machine.observe(site, value if value is not None and value.dtype.kind in "iu" else converted(machine))

    return observe


def memory_step(site: AccessSite, layout: AddressSpace) -> Step | None:
    """Moves the values of a load, a store or an atomic."""
    instruction = site.instruction
    if not site.is_plain or (kind := TYPES.get(type_names(instruction.modifiers)[-1])) is None:
        return None
    if kind.kind == "u" and kind.itemsize == 8:
        kind = SIGNED[8]
    base, results = reader(site.base, I64, layout), results_of(instruction)
    sources = instruction.operands[2 if results else 1 :] if site.kind != "load" else ()
    values = [reader(name, kind, layout) for name in sources[0].names] if sources else []

    def locate(machine: Machine) -> tuple[int, Lanes]:
        address = base(machine)
        if site.space == "shared":
            return SHARED, address + site.offset
        region = region_of(machine.first_active(address))
        return region, address - (np.int64(region) << REGION_BITS) + site.offset

    def load(machine: Machine) -> None:
        region, offset = locate(machine)
        storage = machine.storage.get(region) if site.kind == "load" else None
        for place, result in enumerate(results):
            at = offset + place * kind.itemsize if place else offset
            machine.write(result, storage.read(at, kind) if storage else machine.guess(site, region, kind, at))

    def store(machine: Machine) -> None:
        region, offset = locate(machine)
        if storage := machine.storage.get(region):
            for place, value in enumerate(values):
                storage.write(offset + place * kind.itemsize if place else offset, value(machine), machine.active)

    if "cas" in instruction.modifiers:  # it succeeds at once, so that retry loops end
        return lambda machine: machine.write(results[0], values[0](machine))
    return store if site.kind == "store" else load


def value_step(graph: Dependence, index: int, layout: AddressSpace) -> Step | None:
    """None for an instruction whose effect is not modelled."""
    if index in graph.sites:
        return memory_step(graph.sites[index][0], layout)
    return compute_step(graph.kernel.instructions[index], layout)


def assemble(
    graph: Dependence,
    layout: AddressSpace,
    needed: Container[int],
    step_for: Callable[[int], Step],
) -> list[Code]:
    """A branch that is not needed goes straight to where its paths rejoin."""
    places = {position: place for place, position in enumerate(running_order(graph.blocks))}
    blocks, observed = [Code() for _ in places], set(graph.observed)
    written: list[set[str]] = [set() for _ in blocks]
    for position, code, defined in zip(places, blocks, written, strict=True):
        block = graph.blocks[position]
        for index in block.instructions:
            instruction = graph.kernel.instructions[index]
            for site in graph.sites.get(index, ()):
                if site in observed:
                    code.steps.append(observe_step(site, layout))
                    code.live.update(set(site.inputs) - defined)
            if index in graph.stops:
                code.steps.append(_stop_step(index))
            elif index in needed and instruction.opcode not in ("bra", "brx"):
                code.steps.append(step_for(index))
                code.live.update(set(inputs_of(instruction)) - defined)
                defined.update(results_of(instruction))
        code.successors = tuple(places[after] for after in block.successors)
        if block.condition and block.instructions[-1] in needed:
            code.condition = block.condition
            code.loop_exit = None if block.loop_exit is None else places[block.loop_exit]
            code.live.update({block.condition} - defined)
        elif block.condition:
            code.successors = (places[block.rejoin],)
    _skip_empty(blocks)
    _spread_liveness(blocks, written)
    return blocks


def _stop_step(index: int) -> Step:
    return lambda machine: machine.stop(index)


def _skip_empty(blocks: list[Code]) -> None:
    """Threads with nothing left to do then finish at once, and nobody's registers are kept for them."""
    ahead = list(range(len(blocks)))
    for position in reversed(range(len(blocks) - 1)):
        if not blocks[position].steps and not blocks[position].condition and blocks[position].successors[0] > position:
            ahead[position] = ahead[blocks[position].successors[0]]
    for block in blocks:
        block.successors = tuple(ahead[successor] for successor in block.successors)


def _spread_liveness(blocks: list[Code], written: list[set[str]]) -> None:
    changed = True
    while changed:
        changed = False
        for block, defined in zip(reversed(blocks), reversed(written), strict=True):
            before = len(block.live)
            for successor in block.successors:
                block.live |= blocks[successor].live - defined
            changed |= len(block.live) != before
