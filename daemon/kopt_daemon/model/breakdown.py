"""Where one call of Python code spends the device's time."""

from kopt_daemon.model.base import Frozen
from kopt_daemon.model.device import DeviceFacts
from kopt_daemon.model.finding import Bound, Diagnosis, Finding
from kopt_daemon.model.launch import Geometry
from kopt_daemon.model.outcome import Timing


class KernelShare(Frozen):
    """A kernel as one line launches it. On the CPU device, a PyTorch operator."""

    name: str
    line: int | None = None
    """The Python line that launches it."""
    operator: str = ""
    """The PyTorch operator that it belongs to."""
    calls: int
    total_us: float
    share: float
    """Of the time in which the device was busy."""
    geometry: Geometry | None = None
    registers: int | None = None
    longest_us: float
    position: int | None = None
    """How many kernels the call launches before this one's longest launch. None for a copy or a fill."""
    bound: Bound | None = None
    findings: tuple[Finding, ...] = ()
    diagnosis: Diagnosis | None = None
    """Only the dominant kernel has one."""


class Breakdown(Frozen):
    name: str
    file: str
    device: DeviceFacts
    timing: Timing
    """The whole call, at its slowest benchmark, measured with no profiler."""
    kernels: tuple[KernelShare, ...]
    """The largest share first."""
    least_bytes: int = 0
    """The inputs, parameters and outputs, each counted once."""
    least_us: float | None = None
    """How long this card takes to move that many."""
    notes: tuple[str, ...] = ()

    @property
    def busy_us(self) -> float:
        return sum(kernel.total_us for kernel in self.kernels)
