"""What the store remembers: measurements of a kernel's versions, optimization runs, and their lessons."""

import secrets
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal, TypeAlias

from kopt_daemon.core.base import Frozen, digest
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import KoptError, Remedy
from kopt_daemon.core.finding import Bound, Diagnosis
from kopt_daemon.core.outcome import Outcome, Timing, Verdict
from kopt_daemon.core.program import ProgramReport
from kopt_daemon.core.python import PythonTarget
from kopt_daemon.core.source import FileChange, Project, Source


class Combination(Frozen):
    params: dict[str, str]
    verdict: Verdict | None = None
    """None if it never ran; `reason` says why."""
    reason: str = ""
    version: int | None = None
    """The run's version with this code and launch. Combinations that compile alike share one."""
    median_us: tuple[float, ...] = ()
    """At each timed shape."""
    speedup: float | None = None
    screening: bool = True
    """It was only screened, and did not go through the whole gate."""


class Sweep(Frozen):
    space: dict[str, tuple[str, ...]] = {}
    """Each constant's values. Those of a request are added to the kernel's `tune` annotations, and override them."""
    where: tuple[str, ...] = ()
    """Expressions that a combination must satisfy."""
    combinations: tuple[Combination, ...] = ()
    """The fastest first."""


Author: TypeAlias = Literal["user", "tuner", "model"]


class Measurement(Frozen):
    """One version of a kernel, timed at one shape on one GPU."""

    file: str
    kernel: str
    fingerprint: str
    timing: Timing
    device: DeviceFacts
    measured_at: datetime
    author: Author = "user"
    commit: str | None = None
    signature: str = ""
    """The qualified name and parameter types, which tell overloads apart."""


class Version(Frozen):
    """One trial of a run. Version 0 is the original."""

    number: int
    parent: int | None = None
    round: int = 0
    conversation: int = 0
    """The agent's conversation that it came from, counted from 1."""
    author: Author
    method: str = ""
    """What changed, in a few words."""
    reasoning: str = ""
    parameters: dict[str, str] = {}
    """The tuner's knobs that made this version from its parent."""
    text: str
    """The whole file."""
    others: tuple[Source, ...] = ()
    """The other files that use the kernel."""
    fingerprint: str | None = None
    outcome: Outcome | None = None
    diagnosis: Diagnosis | None = None

    def source(self, path: str) -> Source:
        return Source(path=path, text=self.text, others=self.others)


class Offer(Frozen):
    """A version that passed the whole gate, ready to apply."""

    version: int
    author: Author
    method: str
    reasoning: str
    changes: tuple[FileChange, ...]
    """The kernel's file, then each file that uses the kernel, changed or not."""
    outcome: Outcome
    project: Project = Project()


class Usage(Frozen):
    input_tokens: int = 0
    """All that the model read, from its cache or not."""
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    """The parts of the input that came from the prompt cache, and that went into it at a surcharge."""
    output_tokens: int = 0
    reasoning_tokens: int = 0
    """A part of the output."""
    cost: float | None = None

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def summary(self) -> str:
        cached = f" ({self.cached_tokens:,} cached)" if self.cached_tokens else ""
        reasoning = f" ({self.reasoning_tokens:,} reasoning)" if self.reasoning_tokens else ""
        tokens = f"{self.input_tokens:,} tokens in{cached}, {self.output_tokens:,} out{reasoning}"
        return tokens if self.cost is None else f"{tokens} · cost {self.cost:.4f}"

    @classmethod
    def total(cls, parts: Iterable["Usage"]) -> "Usage":
        spent = list(parts)
        costs = [usage.cost for usage in spent if usage.cost is not None]
        tokens = {name: sum(getattr(usage, name) for usage in spent) for name in cls.model_fields if name != "cost"}
        return cls(**tokens, cost=sum(costs) if costs else None)


class Suite(Frozen):
    """A folder of problems, and the folder that receives their solutions."""

    folder: str
    output: str


class Problem(Frozen):
    """A `KoptError` as a value."""

    message: str
    """As the terminal shows it."""
    cause: str
    """Without the fix, if there is a `remedy`."""
    remedy: Remedy | None = None

    @classmethod
    def of(cls, error: KoptError) -> "Problem":
        return cls(message=str(error), cause=str(error).removesuffix(error.terminal_fix).rstrip(), remedy=error.remedy)


def new_run_id(started_at: datetime) -> str:
    return f"{started_at:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


class Run(Frozen):
    run_id: str
    file: str
    kernel: str
    line: int | None = None
    """The kernel's line in the original, which tells overloads apart."""
    started_at: datetime
    status: Literal["running", "waiting", "done", "cancelled", "failed"]
    """`waiting` is for a reply in a manual folder."""
    device: DeviceFacts
    verdict: Verdict | None = None
    speedup: float | None = None
    reason: str = ""
    """Why the search stopped, and what it found."""
    patch: str | None = None
    offer: Offer | None = None
    trials: int = 0
    tuned: bool = False
    rounds: int = 0
    """With `tuned`, the steps that are finished: a resumed run starts after them."""
    usage: Usage = Usage()
    notes: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    """What went wrong, typed. Each one's message is also in `notes` or `reason`."""
    dismissed: bool = False
    """The user discarded its result in an editor, which then does not bring it up again."""
    operator: str | None = None
    """Another name by which the run is found."""
    task: str = ""
    """What the kernel does, in the user's own words."""
    hint: str = ""
    """The user's own instructions to the model."""
    kopt_version: str | None = None
    sweep: Sweep | None = None
    """The declared space that this run covers, in place of a search."""
    python: PythonTarget | None = None
    """None for a CUDA kernel, and in a listing."""
    suite: Suite | None = None
    program: ProgramReport | None = None
    """Set for a whole program. `file` is then its folder, and `kernel` its command."""
    in_program: bool = False
    """It is one kernel's part of a program's run, which decides whether its result is kept."""
    namesake: int = 0
    """How many of that program's kernels have the same name and come first. It keeps their replies' files apart."""
    started_in: str | None = None
    """The folder of the command that started it, whose project it belongs to as well as to its file's."""


class Exchange(Frozen):
    """One question to a model, kept so that a resumed run never pays for its reply twice."""

    name: str
    round: int = 0
    parent: int = 0
    """The version that the reply edits."""
    method: str = ""
    prompt: str
    reply: str | None = None
    """None while the reply is awaited."""
    usage: Usage = Usage()
    turn: dict[str, Any] | None = None
    """The agent's `Turn`: the messages that continue its conversation. None for a first draft, and in 0.1.0."""
    settled: bool = False
    """The reply's tool calls have run on the run's present device."""


class ToolAnswer(Frozen):
    """What one of the agent's tools says to a client."""

    text: str
    is_error: bool = False
    patch: str | None = None
    """Of the run's offer, if the call made a new one."""
    state: dict[str, Any] = {}
    """What the client sends with its next call."""


class RunOptions(Frozen):
    """What a run starts with, beside its kernel."""

    operator: str | None = None
    task: str = ""
    hint: str = ""
    exchanges: tuple[Exchange, ...] = ()
    """Those that wrote the kernel. They count towards the run's tokens and cost."""
    suite: Suite | None = None
    sweep: Sweep | None = None
    started_in: str | None = None
    in_program: bool = False
    namesake: int = 0
    by_client: bool = False
    """Nothing is searched: the client calls the agent's tools itself."""


class Lesson(Frozen):
    """What one change did to one kernel, kept to guide later runs."""

    kernel: str
    kernel_key: str
    """The same for the same code, wherever its file is."""
    traits: tuple[str, ...]
    bound: Bound | None = None
    device: str
    author: Author
    method: str
    parameters: dict[str, str] = {}
    verdict: Verdict
    speedup: float | None = None
    reason: str = ""
    diff: str = ""
    change: FileChange | None = None
    """Set for a run's winner, which a later run on the same kernel tries first."""
    other_changes: tuple[FileChange, ...] = ()
    """What that winner did to the other files that use the kernel."""
    learned_at: datetime
    project: str | None = None
    """The root of the project whose code this holds. Lessons from 0.1.0 have none: their runs tell."""

    @property
    def lesson_id(self) -> str:
        return digest(self.kernel_key, self.device, self.author, self.method, *filter(None, [self.project]))[:10]
