"""The address space, and the machine that runs many threads in step on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kopt_daemon.ptx.sites import AccessSite
from kopt_daemon.ptx.syntax import FlatKernel, Variable
from kopt_daemon.ptx.values import Lanes, Type, cast

NOWHERE, SHARED, LOCAL, PARAMETERS, FIRST_VARIABLE = range(5)
REGION_BITS = 44
_WIDEST = 16
_MOST_STORED = 1 << 28


def base_of(region: int) -> int:
    return region << REGION_BITS


def region_of(address: Lanes) -> Lanes:
    return (address + (1 << REGION_BITS - 1)) >> REGION_BITS


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass
class AddressSpace:
    """Where each symbol lies. As on a GPU, a shared variable's address is its offset, so that it fits 32 bits."""

    addresses: dict[str, int] = field(default_factory=dict)
    sizes: dict[int, int] = field(default_factory=dict)
    """The bytes in each region; for shared memory, up to where the dynamic part starts."""
    variables: dict[int, Variable] = field(default_factory=dict)
    """The `__device__` and `__constant__` variables, by region."""

    @property
    def first_buffer(self) -> int:
        return FIRST_VARIABLE + len(self.variables)

    def pack(self, region: int, variables: Sequence[Variable]) -> None:
        end = 0
        for variable in sorted(variables, key=lambda variable: variable.size == 0):
            start = round_up(end, max(variable.alignment, _WIDEST if region == SHARED else 1))
            self.addresses[variable.name] = start + (0 if region == SHARED else base_of(region))
            end = start + variable.size
        self.sizes[region] = end


def lay_out(kernel: FlatKernel) -> AddressSpace:
    layout = AddressSpace()
    variables = kernel.variables.values()
    layout.pack(SHARED, [variable for variable in variables if variable.space == "shared"])
    layout.pack(LOCAL, [variable for variable in variables if variable.space == "local"])
    layout.pack(PARAMETERS, kernel.parameters)
    for variable in variables:
        if variable.space in ("global", "const"):
            layout.pack(layout.first_buffer, [variable])
            layout.variables[layout.first_buffer] = variable
    return layout


class Storage:
    """A region whose contents are kept: one copy, or one for each block or thread. Stray addresses are clamped."""

    def __init__(self, size: int, contents: bytes = b"", owners: Lanes = None) -> None:
        copies = 1 if owners is None else int(owners[-1]) + 1
        self.size = round_up(max(min(size, _MOST_STORED // copies), 1), _WIDEST)
        self.starts = None if copies == 1 else owners * self.size
        self.data = np.zeros(copies * self.size, np.uint8)
        if contents:
            self.data[: len(contents)] = np.frombuffer(contents, np.uint8)

    def _index(self, offset: Lanes, kind: Type) -> Lanes:
        last = self.size - kind.itemsize
        inside = np.minimum(np.maximum(offset, 0), last) if offset.ndim else min(max(int(offset), 0), last)
        return (inside if self.starts is None else inside + self.starts) // kind.itemsize

    def read(self, offset: Lanes, kind: Type) -> Lanes:
        return self.data.view(kind)[self._index(offset, kind)]

    def write(self, offset: Lanes, value: Lanes, active: Lanes) -> None:
        index = self._index(offset, value.dtype)
        if value.ndim or not isinstance(index, int):
            index, value = np.broadcast_arrays(index, value)
            if active is not None:
                index, value = index[active], value[active]
        self.data.view(value.dtype)[index] = value


Step = Callable[["Machine"], None]


@dataclass
class Code:
    """A basic block, ready to run."""

    steps: list[Step] = field(default_factory=list)
    successors: tuple[int, ...] = ()
    condition: str | None = None
    loop_exit: int | None = None
    live: set[str] = field(default_factory=set)
    """The registers that a thread waiting at the start of this block still needs."""


class Machine(ABC):
    """Subclasses say what lies outside the kernel: the contents of buffers, and who watches the accesses."""

    def __init__(self, registers: dict[str, Lanes], storage: dict[int, Storage], lane_count: int) -> None:
        self.registers = registers
        self.storage = storage
        self.lane_count = lane_count
        self.active: Lanes = None
        """Which threads are running; None when all are."""
        self.steps_taken = 0
        self.zero_divisions: set[int] = set()
        self._waiting: dict[int, Lanes] = {}
        self._kept: list[set[str]] = []

    @abstractmethod
    def observe(self, site: AccessSite, base: Lanes) -> None:
        """The active threads access `site.offset` past `base`, which is an offset if the site's space is shared."""

    @abstractmethod
    def guess(self, site: AccessSite, region: int, kind: Type, offset: Lanes) -> Lanes:
        """What a load gives from a region that has no storage."""

    @abstractmethod
    def stop(self, index: int) -> None:
        """The active threads reached a trap, or an instruction that cannot be followed."""

    def write(self, name: str, value: Lanes) -> None:
        for live in self._kept:
            if name in live and name in self.registers:
                old = self.registers[name]
                kind = old.dtype if old.dtype.itemsize > value.dtype.itemsize else value.dtype
                value = np.where(self.active, cast(value, kind), cast(old, kind))
                break
        self.registers[name] = value

    def first_active(self, value: Lanes) -> int:
        return int(value if value.ndim == 0 else value[0 if self.active is None else self.active.argmax()])

    def run(self, blocks: list[Code], budget: int, loop_limit: int | None = None) -> bool:
        """False if the budget of steps ran out. Loops are left early once they have gone round `loop_limit` times."""
        end, number = len(blocks) - 1, 0
        visits = [0] * len(blocks)
        with np.errstate(all="ignore"):
            while number != end:
                block = blocks[number]
                self.steps_taken += len(block.steps) + 1
                if self.steps_taken > budget:
                    return False
                for step in block.steps:
                    step(self)
                visits[number] += 1
                if loop_limit and block.loop_exit is not None and visits[number] > loop_limit:
                    number = block.loop_exit
                else:
                    number = self._branch(block, end)
                if self._waiting:
                    number = self._schedule(number, blocks)
        return True

    def _branch(self, block: Code, end: int) -> int:
        """The next block of the threads that stay active. Any others are left waiting."""
        successors = block.successors
        choice = self.registers.get(block.condition) if block.condition else None
        if choice is None:
            return successors[0]
        if choice.ndim == 0:
            return successors[min(max(int(choice), 0), len(successors) - 1)]
        masks = [~choice, choice] if choice.dtype.kind == "b" else [choice == case for case in range(len(successors))]
        if self.active is not None:
            masks = [mask & self.active for mask in masks]
        taken = [(after, mask) for after, mask in zip(successors, masks, strict=True) if np.count_nonzero(mask)]
        if len(taken) == 1:
            return taken[0][0]
        for after, mask in taken:
            if after != end:
                self._wait(after, mask)
        return end

    def _wait(self, number: int, mask: Lanes) -> None:
        self._waiting[number] = self._waiting[number] | mask if number in self._waiting else mask

    def _schedule(self, number: int, blocks: list[Code]) -> int:
        if number < min(self._waiting):
            return number
        if number != len(blocks) - 1:
            self._wait(number, self.active)
        number = min(self._waiting)
        mask = self._waiting.pop(number)
        self.active = None if not self._waiting and mask.all() else mask
        self._kept = [blocks[waiting].live for waiting in self._waiting]
        return number
