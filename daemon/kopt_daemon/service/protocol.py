"""The daemon's requests and their results. JSON-RPC carries them: `ListRunsRequest` is the method `list_runs`."""

from typing import Any, ClassVar, Generic, TypeVar, cast

from pydantic import Field, ValidationError
from pydantic.alias_generators import to_snake

from kopt_daemon.core.assembly import KernelAssembly, Language
from kopt_daemon.core.base import Frozen
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import Remedy
from kopt_daemon.core.finding import Bound, Diagnosis, Finding
from kopt_daemon.core.home import working_folder
from kopt_daemon.core.outcome import Outcome, Timing
from kopt_daemon.core.python import Breakdown, PythonEntry, PythonOptions, PythonProblem, PythonTarget
from kopt_daemon.core.records import RunRecord
from kopt_daemon.core.run import Lesson, Measurement, Run, RunOptions, ToolAnswer
from kopt_daemon.core.settings import Settings
from kopt_daemon.core.source import FileChange, Source
from kopt_daemon.core.task import FirstDraft, Task

ResultT = TypeVar("ResultT", bound=Frozen)


class Request(Frozen, Generic[ResultT]):
    method: ClassVar[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.method = vars(cls).get("method") or to_snake(cls.__name__.removesuffix("Request"))

    @classmethod
    def result_type(cls) -> type[ResultT]:
        """The type argument of the nearest generic base, such as `FileReport` in `KernelRequest[FileReport]`."""
        arguments = (base.__pydantic_generic_metadata__["args"] for base in cls.__mro__ if issubclass(base, Request))
        return cast(type[ResultT], next(filter(None, arguments))[0])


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
    notes: tuple[str, ...] = ()
    """What kopt chose where the source left a choice."""
    fixed_geometry: str | None = None
    """Why a candidate must keep the grid and the block, if it must."""


class KernelReport(Frozen):
    """What is known of one kernel. Each request fills in as much as it learned."""

    name: str
    line: int
    instances: tuple[str, ...] = ()
    fingerprint: str | None = None
    compiles: bool | None = True
    """None where that is not known, as for a template of which kopt has no instance."""
    registers: int | None = None
    shared_bytes: int | None = None
    spill_bytes: int | None = None
    launch: LaunchSummary | None = None
    reason: str | None = None
    """Why there is no launch, or no measurement: the cause and the fix."""
    remedy: Remedy | None = None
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

    arch: str | None = None


class AssemblyRequest(KernelRequest[KernelAssembly]):
    """Compiles one instance and lists it. `kernel` may name the instance, as in `scale<float>`."""

    arch: str | None = None
    language: Language = "sass"
    candidate: Source | None = None
    """Another version of the file, to align with."""


class BenchRequest(KernelRequest[FileReport]):
    """Times, reporting each `Measured` as it arrives."""

    reuse: bool = False
    """Take an unchanged kernel's result from the store, at no cost in GPU time."""
    kernel_shapes: dict[str, str] = Field(default_factory=dict)
    """Shapes by kernel name, for where `shapes` is None."""


class ProfileRequest(BenchRequest):
    """Times, then diagnoses, reporting `Measured` and each partial or whole `Diagnosed`."""


class StoredDiagnosis(Frozen):
    diagnosis: Diagnosis | None


class StoredDiagnosisRequest(Request[StoredDiagnosis]):
    """The diagnosis that goes with a measurement, on the lines of `source`. Needs no GPU."""

    source: Source
    measurement: Measurement


class CompareRequest(KernelRequest[Outcome]):
    """The gate. `source` is the original."""

    candidate: Source


class ReverifyRequest(CompareRequest):
    """The whole gate for a result that was carried over to newer text, with the other files of both."""


class DiagnoseRequest(KernelRequest[StoredDiagnosis]):
    """Profiles a version that a search has timed, and adds nothing to the kernel's history."""

    timing: Timing


class PythonRequest(Request[ResultT], Generic[ResultT]):
    problem: PythonProblem
    options: PythonOptions
    settings: Settings


class PythonCompareRequest(PythonRequest[Outcome]):
    """The gate for a Python target. The candidate is timed against `old`, or else the eager reference."""

    method = "compare_python"
    candidate: PythonEntry
    old: PythonEntry | None = None


class PythonBench(FileReport):
    """A row each for the entry, the eager reference and torch.compile, where they were timed."""

    notes: tuple[str, ...]


class PythonBenchRequest(PythonRequest[PythonBench]):
    method = "bench_python"
    entry: PythonEntry | None = None


class OptimizeRequest(KernelRequest[Run]):
    """Searches, reporting `Progress`, `Tried` and `Offered`. Writes no file."""

    api_key: str | None = Field(default=None, repr=False)
    run_options: RunOptions = Field(default_factory=RunOptions)


class PythonOptimizeRequest(Request[Run]):
    """Searches on a Python target, reporting as `OptimizeRequest` does. Writes no file."""

    method = "optimize_python"
    target: PythonTarget
    settings: Settings
    api_key: str | None = Field(default=None, repr=False)
    run_options: RunOptions = Field(default_factory=RunOptions)


class PythonProfileRequest(PythonRequest[Breakdown]):
    method = "profile_python"
    entry: PythonEntry | None = None


class DraftRequest(Request[FirstDraft]):
    """Writes a first kernel and checks it against a reference, reporting `Progress`. Writes no file."""

    task: Task
    settings: Settings
    api_key: str | None = Field(default=None, repr=False)


class ResumeRequest(Request[Run]):
    """Continues a stored run, reporting as `OptimizeRequest` does."""

    run_id: str
    settings: Settings
    unconfined: bool = False
    api_key: str | None = Field(default=None, repr=False)
    hint: str | None = None
    """Replaces the run's own."""


class CallToolRequest(Request[ToolAnswer]):
    """Runs one of the agent's tools on a run that was started `by_client`. With no tool, describes the task."""

    run_id: str
    settings: Settings
    tool: str | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)
    state: dict[str, Any] = Field(default_factory=dict)


class History(Frozen):
    measurements: tuple[Measurement, ...]
    """Oldest first, over every shape and GPU."""
    truncated: bool = False
    """Some kernel has older measurements than the request's limit let through."""


class HistoryRequest(Request[History]):
    file: str | None
    """None means every file."""
    kernel: str | None = None
    limit: int = Field(default=200, ge=1, le=1_000_000)
    """For each kernel."""


class EditReview(Frozen):
    outcome: Outcome | None
    """None where no earlier version was measured, or the two cannot be compared."""


class ReviewEditRequest(KernelRequest[EditReview]):
    """Compares the user's own edit of a kernel with its last measured version."""

    since: str | None = None
    """The fingerprint of another measured version to compare with."""


class RestoreRequest(KernelRequest[FileChange]):
    """The change that brings back a measured version of one kernel, leaving the rest of the file alone."""

    fingerprint: str


class DeviceRequest(Request[DeviceFacts]):
    """The device that these settings select."""

    settings: Settings


class RunList(Frozen):
    runs: tuple[Run, ...]
    """Newest first, without offers and patches."""
    active: tuple[str, ...] = ()
    """The runs that a daemon is working on, on any machine. Any other that says `running` was interrupted."""


class ListRunsRequest(Request[RunList]):
    accepted: bool = False
    """Only the runs whose result passed the gate."""
    file: str | None = None


class DismissRunRequest(Request[RunList]):
    """Marks a run's result as discarded. It stays in the store."""

    run_id: str


class SaveRunRequest(Request[Run]):
    """Stores a whole program's run, which its client drives."""

    record: RunRecord


class LoadRunRequest(Request[RunRecord]):
    run: str | None = None
    """An id or its start, or else a kernel or a file for its latest run. None means the latest."""
    folder: str = Field(default_factory=working_folder)
    """The client's, whose project a name is looked up in."""
    will_write: bool = False
    """Whether the client will continue or apply the run, so that a name may not mean another project's."""
    with_trials: bool = True


class RunnerRequest(Request[Source]):
    """The run's best version as a program that builds with nvcc alone."""

    run_id: str


class Lessons(Frozen):
    lessons: tuple[Lesson, ...]


class KnowledgeRequest(Request[Lessons]):
    words: str = ""
    forget: tuple[str, ...] = ()
    """The ids of lessons to remove. They are then the answer."""


class StoreStatus(Frozen):
    path: str
    set_aside: tuple[str, ...]
    """Earlier stores that were found damaged."""


class StoreStatusRequest(Request[StoreStatus]):
    """Opens the store, and so migrates it, or sets it aside if it is damaged."""


class DaemonStatus(Frozen):
    """`status` and `stop` reach daemons of other builds too, so any field added here needs a default."""

    pid: int
    socket: str
    log: str
    uptime_seconds: float
    clients: int
    jobs: tuple[str, ...]


class StatusRequest(Request[DaemonStatus]):
    """Does not count as use, so it keeps no idle daemon alive."""


class StopRequest(StatusRequest):
    """Cancels every job, then exits."""


def describe_invalid(error: ValidationError) -> str:
    """The first fault of a message, without its values, which may hold a key."""
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc'])) or 'its text'}: {fault['msg']}"
