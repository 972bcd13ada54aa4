"""A whole program as the thing to make faster: its commands, and what became of each of its kernels."""

from typing import Literal, TypeAlias

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.finding import Bound
from kopt_daemon.core.outcome import Verdict
from kopt_daemon.core.source import FileChange


class ProgramCommands(Frozen):
    """Each is a list of arguments that runs in `folder`. An empty one was not given."""

    folder: str
    run: tuple[str, ...]
    build: tuple[str, ...] = ()
    check: tuple[str, ...] = ()


class ProgramKernel(Frozen):
    """One kernel, with all of its instances."""

    name: str
    share: float
    """Of the program's GPU time."""
    total_us: float
    launches: int
    file: str | None = None
    line: int | None = None
    bound: Bound | None = None
    verdict: Verdict | None = None
    """None if it was not searched. `faster` and `correct` mean that its edit is in the patch."""
    speedup: float | None = None
    reason: str = ""
    run_id: str | None = None
    """That of its own search."""


class Fusion(Frozen):
    """A fusion of neighbouring launches that was tried, or a removal between them."""

    kind: Literal["fusion", "memset", "synchronize"]
    name: str
    file: str
    line: int
    verdict: Literal["faster", "same"] = "same"
    """`faster` means that it is in the patch."""
    speedup: float | None = None
    """Of what it concerns: its kernels, all memsets, or the gaps before launches. None if none of that is left."""
    reason: str = ""
    run_id: str | None = None


OutsideKind: TypeAlias = Literal["copies to the GPU", "copies to the host", "device copies", "memsets", "gaps"]
"""In a gap the GPU is idle, between the program's first work on it and its last."""


class OutsideTime(Frozen):
    """One kind of the GPU's time outside kernels."""

    kind: OutsideKind
    count: int
    total_us: float
    bytes: int = 0


class ProgramTimes(Frozen):
    gpu_us: float
    """The sum of its kernels' durations. Where the patch replaces a memset or a device copy, all those count too."""
    wall_us: float


class ProgramReport(Frozen):
    commands: ProgramCommands
    kernels: tuple[ProgramKernel, ...] = ()
    """The most GPU time first."""
    outside: tuple[OutsideTime, ...] = ()
    """Of the original, the most time first."""
    fusions: tuple[Fusion, ...] = ()
    basis: Literal["measured", "projected"] = "projected"
    """`measured` where the program was built from its sources and timed."""
    before: ProgramTimes | None = None
    after: ProgramTimes | None = None

    @property
    def edited(self) -> list[ProgramKernel]:
        return [each for each in self.kernels if each.verdict in ("faster", "correct")]

    @property
    def kept_fusions(self) -> list[Fusion]:
        return [each for each in self.fusions if each.verdict == "faster"]

    def fusion_of(self, run_id: str | None) -> Fusion | None:
        """The fusion that a search was for, if it was for no kernel of the program's own."""
        return next((each for each in self.fusions if run_id and each.run_id == run_id), None)


class Patch(Frozen):
    """Edits of several kernels, each on top of those before."""

    changes: tuple[FileChange, ...] = ()

    def text_of(self, path: str) -> str | None:
        return next((each.after for each in self.changes if each.path == path), None)

    def followed_by(self, later: tuple[FileChange, ...]) -> "Patch":
        merged = {each.path: each for each in self.changes}
        for change in (each for each in later if each.before != each.after):
            merged[change.path] = merged.get(change.path, change).model_copy(update={"after": change.after})
        return Patch(changes=tuple(merged.values()))
