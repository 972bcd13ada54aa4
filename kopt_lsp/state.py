"""All that the server knows of each document, kernel and job. Everything that the user sees is drawn from this."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum, StrEnum, auto

from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.events import Tried
from kopt_daemon.core.finding import Diagnosis
from kopt_daemon.core.outcome import Outcome, Timing
from kopt_daemon.core.run import Measurement, Offer, Problem, Usage
from kopt_daemon.report.results import UnverifiedTrial
from kopt_daemon.service.protocol import KernelReport
from kopt_lsp.snapshot import KernelSite, Learned, OwnCode, Snapshot

Reports = tuple[KernelReport, KernelReport]
"""The original's and a result's, which tell why that is faster."""


@dataclass(frozen=True)
class Timed:
    timings: tuple[Timing, ...]
    """Never empty."""
    device: DeviceFacts
    fingerprint: str | None
    recalled: bool = False
    """Taken from the store without asking a GPU, so it is shown with the name of the one that measured it."""


class Activity(StrEnum):
    OPTIMIZING = "Optimizing"
    PROFILING = "Profiling"
    TIMING = "Timing"
    VERIFYING = "Verifying"


@dataclass(eq=False)
class EditorJob:
    """It is its kernel's `job` for exactly as long as its task runs."""

    activity: Activity
    site: KernelSite
    automatic: bool
    """Started by opening or saving, so it gives way to what the user asks for."""
    task: asyncio.Task[None] = field(init=False)
    step: str = ""
    step_started: float = field(default_factory=time.monotonic)

    def advance(self, step: str) -> None:
        self.step, self.step_started = step, time.monotonic()


class Ending(StrEnum):
    DONE = "done"
    CANCELLED = "cancelled"
    FAILED = "failed"
    WAITING = "waiting"
    """For a reply in a manual folder."""
    INTERRUPTED = "interrupted"
    """Its daemon stopped."""


@dataclass(eq=False)
class Search:
    """The latest optimization of a kernel, running or over."""

    code: OwnCode
    """What it started from."""
    hint: str = ""
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    run_id: str | None = None
    ending: Ending | None = None
    """None for exactly as long as its job runs."""
    summary: str = ""
    """What a search that is done found, and why it stopped."""
    problems: Sequence[Problem] = ()
    notes: Sequence[str] = ()
    steps: list[str] = field(default_factory=list)
    trials: dict[int, Tried] = field(default_factory=dict)
    """By version: a finalist's full trial replaces its first look."""
    unverified: Sequence[UnverifiedTrial] = ()
    usage: Usage = field(default_factory=Usage)
    discarded: int | None = None
    """The version that the user last discarded."""
    settled: bool = False
    """The user applied a result of it, so it offers no other, and is not there to be resumed."""


class Standing(Enum):
    WAITING = auto()
    HELD = auto()
    """The kernel or its launch was edited after the search began."""
    APPLIED = auto()


@dataclass(frozen=True)
class Result:
    """A kernel's latest verified rewrite. It outlives its search, until it is discarded or another replaces it."""

    run_id: str
    offer: Offer
    before: OwnCode
    after: OwnCode
    standing: Standing = Standing.WAITING
    is_old: bool = False
    """It was applied once, or was found before the server started, so later edits of the kernel do not bring it up."""
    reports: Reports | None = None

    def same_version(self, other: "Result | None") -> bool:
        return other is not None and (self.run_id, self.offer.version) == (other.run_id, other.offer.version)


@dataclass
class KernelState:
    report: Learned[KernelReport] | None = None
    timed: Learned[Timed] | None = None
    diagnosis: Learned[Diagnosis] | None = None
    review: Learned[Outcome] | None = None
    unreviewed_since: Timed | None = None
    """The version that the next review compares with. It stays if another save cuts a review short."""
    problem: Learned[Problem] | None = None
    """Why the last attempt to check or measure failed."""
    history: tuple[Measurement, ...] = ()
    job: EditorJob | None = None
    search: Search | None = None
    result: Result | None = None
    reviewed: Result | None = None
    """The one that the user was shown. Only that is ever applied, though the search may have found a better."""
    lenses: tuple[tuple[object, ...], bytes] | None = None
    """The last ones sent: what they were made from, and their JSON."""

    @property
    def searching(self) -> bool:
        return self.job is not None and self.job.activity is Activity.OPTIMIZING

    @property
    def has_waiting_result(self) -> bool:
        return self.result is not None and self.result.standing is Standing.WAITING


@dataclass(eq=False)
class Document:
    snapshot: Snapshot
    kernels: defaultdict[str, KernelState] = field(default_factory=lambda: defaultdict(KernelState))
    is_open: bool = True
    """A closed one is kept, with its text from disk, while it has a job or a result that waits."""
    focus: int = 0
    """The offset of the last edit. Kernels near it are checked and measured first."""
    recheck: set[str] = field(default_factory=set)
    """Kernels to check again though their text stands: a header or a setting may have changed."""
    just_saved: set[str] = field(default_factory=set)
    """Kernels that no measuring pass has reached since a save. Those that were edited are owed a review."""
    measure_after_change: bool = False
    """Set while an edit of kopt's own is on its way to the buffer."""
    published: bool = False
    passes: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    """The background walks over the kernels, by purpose."""
