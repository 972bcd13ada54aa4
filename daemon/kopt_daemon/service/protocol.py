"""The daemon's requests and their results. JSON-RPC carries them; `method` names each one."""

from typing import ClassVar, Generic, TypeVar

from kopt_daemon.model.base import Frozen
from kopt_daemon.model.device import DeviceFacts
from kopt_daemon.model.finding import Bound, Diagnosis, Finding
from kopt_daemon.model.outcome import Outcome, Timing
from kopt_daemon.model.run import Measurement, Run
from kopt_daemon.model.settings import Settings
from kopt_daemon.model.source import FileChange, Source

ResultT = TypeVar("ResultT", bound=Frozen)


class Request(Frozen, Generic[ResultT]):
    method: ClassVar[str]
    result_type: ClassVar[type[Frozen]]


class KernelRequest(Request[ResultT], Generic[ResultT]):
    source: Source
    settings: Settings
    kernel: str | None = None
    """A name; None means every kernel, or the only one where a request takes just one."""
    line: int | None = None
    """Tells overloads apart."""
    shapes: str | None = None
    """As the user typed them."""


class LaunchSummary(Frozen):
    origin: str
    dimensions: tuple[str, ...]
    buffers: dict[str, str]
    """Each buffer's type and extent, such as `f32[rows*cols]`."""


class KernelReport(Frozen):
    """What is known of one kernel. Each request fills in as much as it learned."""

    name: str
    line: int
    instances: tuple[str, ...] = ()
    fingerprint: str | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    spill_bytes: int | None = None
    launch: LaunchSummary | None = None
    reason: str | None = None
    """Why there is no launch, or no measurement: the cause and the fix."""
    findings: tuple[Finding, ...] = ()
    results: tuple[Timing, ...] = ()
    bound: Bound | None = None
    diagnosis: Diagnosis | None = None


class FileReport(Frozen):
    file: str
    kernels: tuple[KernelReport, ...]
    device: DeviceFacts | None = None


class CheckRequest(KernelRequest[FileReport]):
    """Compiles and predicts. Runs nothing."""

    method = "check"
    result_type = FileReport
    arch: str | None = None


class BenchRequest(KernelRequest[FileReport]):
    """Times, reporting each `Measured` as it arrives."""

    method = "bench"
    result_type = FileReport
    reuse: bool = False
    """Take an unchanged kernel's result from the store, at no cost in GPU time."""


class ProfileRequest(BenchRequest):
    """Times, then diagnoses, reporting `Measured` and each stage's `Diagnosed`."""

    method = "profile"


class CompareRequest(KernelRequest[Outcome]):
    """The gate. `source` is the original."""

    method = "compare"
    result_type = Outcome
    candidate: Source


class OptimizeRequest(KernelRequest[Run]):
    """Searches, reporting `Progress`, `Tried` and `Offered`. Writes no file."""

    method = "optimize"
    result_type = Run
    api_key: str | None = None


class History(Frozen):
    measurements: tuple[Measurement, ...]
    """Oldest first, over every shape and GPU."""


class HistoryRequest(Request[History]):
    method = "history"
    result_type = History
    file: str
    kernel: str | None = None


class EditReview(Frozen):
    outcome: Outcome | None
    """None where no earlier version was measured, or the two cannot be compared."""


class ReviewEditRequest(KernelRequest[EditReview]):
    """Compares the user's own edit of a kernel with its last measured version."""

    method = "review_edit"
    result_type = EditReview


class RestoreRequest(KernelRequest[FileChange]):
    """The change that brings back a measured version of one kernel, leaving the rest of the file alone."""

    method = "restore"
    result_type = FileChange
    fingerprint: str


class DeviceRequest(Request[DeviceFacts]):
    """The device that these settings select."""

    method = "device"
    result_type = DeviceFacts
    settings: Settings
