"""What the rules work from: `StaticEvidence` for a prediction, and `Evidence` for a measurement."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from kopt_daemon.core.build import Binary, CompiledKernel, Resources, compiled_path
from kopt_daemon.core.counters import Counters, InstructionCounters
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.element import Element
from kopt_daemon.core.finding import Ceilings, Finding
from kopt_daemon.core.hardware import SECTOR_BYTES
from kopt_daemon.core.launch import Launch
from kopt_daemon.core.lexicon import only_code
from kopt_daemon.core.occupancy import Occupancy, occupancy
from kopt_daemon.core.source import Span
from kopt_daemon.diagnosis import metrics
from kopt_daemon.ptx.sliced import SlicedKernel
from kopt_daemon.ptx.syntax import Instruction

GLOBAL_STALLS = ("long_sb", "lg", "drain", "tex")
SHARED_STALLS = ("short_sb", "mio")
ATOMICS = ("ATOM", "ATOMG", "ATOMS", "RED", "REDG")
STORES = ("ST", "STG", "STS", "STL", "STSM")


@dataclass
class StaticEvidence:
    """What is known with no GPU: the source, the PTX, the compiler's figures and a typical launch."""

    prepared: CompiledKernel
    binary: Binary
    kernel: SlicedKernel
    launch: Launch
    facts: DeviceFacts

    def line_of(self, instruction: Instruction) -> int | None:
        """The innermost of its positions in the kernel's own file."""
        return next((at.line for at in instruction.origin if at.file in self._own_files and at.line), None)

    def span_of(self, line: int) -> Span:
        last = len(self._line_starts) - 1
        return Span(start=self._line_starts[min(line - 1, last)], end=self._line_starts[min(line, last)])

    def code_in(self, span: Span) -> str:
        return only_code(self.prepared.source.text[span.start : span.end])

    @cached_property
    def _line_starts(self) -> list[int]:
        text = self.prepared.source.text
        return [0, *(match.end() for match in re.finditer(r"\r\n?|\n", text)), len(text)]

    @cached_property
    def _own_files(self) -> set[int]:
        own = os.path.realpath(compiled_path(self.prepared.source.path))
        return {number for number, path in self.kernel.files.items() if os.path.realpath(path) == own}


@dataclass(frozen=True)
class Evidence:
    """What is known about one timed launch, and the sums that several rules take over it."""

    kernel_line: int
    launch: Launch
    resources: Resources
    median_us: float
    facts: DeviceFacts
    ceilings: Ceilings
    least_bytes: int | None
    """Each buffer once for reading and once for writing, where the code shows which it does."""
    source_text: str = ""
    """The text that was measured, which the file on disk may no longer hold."""
    predicted: tuple[Finding, ...] = ()
    counters: Counters = field(default_factory=Counters)

    def fraction(self, metric: str) -> float | None:
        """A metric that ncu gives in percent."""
        value = self.counters.metrics.get(metric)
        return None if value is None else min(value / 100, 1.0)

    @property
    def is_launch_bound(self) -> bool:
        return self.median_us <= 2 * self.ceilings.launch_floor_us

    @property
    def holds_doubles(self) -> bool:
        return any(buffer.element is Element.F64 for buffer in self.launch.buffers)

    @property
    def uses_tensor_cores(self) -> bool:
        return any(instruction.opcode.endswith("MMA") for instruction in self.instructions)

    @property
    def dram_bytes(self) -> float | None:
        values = self.counters.metrics
        if metrics.DRAM_READ in values and metrics.DRAM_WRITTEN in values:
            return values[metrics.DRAM_READ] + values[metrics.DRAM_WRITTEN]
        # An integrated GPU (Orin, Thor, GB10) has no DRAM counters, so L2's traffic with system memory stands in.
        if self.facts.integrated and (read := values.get(metrics.SYSTEM_SECTORS_READ)) is not None:
            # Every write to L2 is counted, though repeated ones leave it once.
            written = SECTOR_BYTES * values.get(metrics.SYSTEM_SECTORS_WRITTEN, 0.0)
            return SECTOR_BYTES * read + min(written, self.launch.size or written)
        return values.get(metrics.DRAM_MOVED)

    @property
    def dram_busy(self) -> float | None:
        """By its own counter. Where the profile has none, its traffic as a share of the measured bandwidth."""
        if metrics.DRAM in self.counters.metrics or metrics.L2 not in self.counters.metrics:
            return self.fraction(metrics.DRAM)
        traffic = self.least_bytes if self.dram_bytes is None else self.dram_bytes
        if traffic is None or self.is_launch_bound:
            return None
        seconds = (self.median_us - self.ceilings.launch_floor_us) / 1e6
        return min(traffic / seconds / self.ceilings.bytes_per_second, 1.0)

    @property
    def busiest(self) -> float:
        """How busy the busiest unit is. What is left is all that better latency hiding could win."""
        return max(busy or 0.0 for busy in (self.dram_busy, *map(self.fraction, (metrics.SM, metrics.L2, metrics.L1))))

    @cached_property
    def occupancy(self) -> Occupancy:
        """What the launch's resources allow."""
        return occupancy(self.facts, self.resources, self.launch.geometry)

    @property
    def instructions(self) -> tuple[InstructionCounters, ...]:
        return self.counters.instructions

    @cached_property
    def samples(self) -> int:
        return sum(sum(instruction.stalls.values()) for instruction in self.instructions)

    def stall_share(self, reasons: Iterable[str], among: Iterable[InstructionCounters] | None = None) -> float:
        """The share of all warp samples that were stalled for one of `reasons`."""
        wanted = set(reasons)
        instructions = self.instructions if among is None else among
        found = sum(count for each in instructions for reason, count in each.stalls.items() if reason in wanted)
        return found / max(self.samples, 1)

    def line_of(self, instruction: InstructionCounters) -> int:
        return instruction.place.line if instruction.place else self.kernel_line

    def by_line(self, keep: Callable[[InstructionCounters], object]) -> dict[int, list[InstructionCounters]]:
        lines: dict[int, list[InstructionCounters]] = defaultdict(list)
        for instruction in filter(keep, self.instructions):
            lines[self.line_of(instruction)].append(instruction)
        return lines

    @cached_property
    def blamed(self) -> dict[int, Counter[str]]:
        """Stall samples by line and reason. A wait is sampled after its cause, so two kinds move back to it."""
        lines: dict[int, Counter[str]] = defaultdict(Counter)
        causes: dict[str, int] = {}
        for instruction in self.instructions:
            line = self.line_of(instruction)
            for reason, count in instruction.stalls.items():
                lines[causes.get(reason, line)][reason] += count
            if instruction.opcode == "BAR":
                causes["barrier"] = line
            elif instruction.sectors and instruction.opcode in STORES + ATOMICS:
                causes["drain"] = line
        return lines

    def line_share(self, line: int) -> float:
        return self.blamed.get(line, Counter()).total() / max(self.samples, 1)
