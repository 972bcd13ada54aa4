"""Where one call of Python code spends the device's time."""

from kopt_daemon.model.base import Frozen
from kopt_daemon.model.device import DeviceFacts
from kopt_daemon.model.finding import Bound, Diagnosis, Finding
from kopt_daemon.model.launch import Allocation, Geometry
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
    function: str = ""
    position: int = 0
    """Which launch is the longest: its function's name, and how many of that name the call makes before it."""
    bound: Bound | None = None
    findings: tuple[Finding, ...] = ()
    diagnosis: Diagnosis | None = None
    """Only the dominant kernel has one."""


class Trace(Frozen):
    """What PyTorch's profiler saw of one call."""

    kernels: tuple[KernelShare, ...]
    buffers: tuple[Allocation, ...]
    """The inputs, parameters and outputs."""


class Breakdown(Frozen):
    name: str
    file: str
    device: DeviceFacts
    timing: Timing
    """The whole call, at its last benchmark, measured with no profiler."""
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
