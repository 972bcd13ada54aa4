"""What the gate can ask of the runner. Each kernel runs in a call of its own, so that a fault shows whose it is."""

import math
import time
from functools import partial
from typing import TYPE_CHECKING

from kopt_daemon.core.build import Binary
from kopt_daemon.core.device import CPU
from kopt_daemon.core.element import Element
from kopt_daemon.core.finding import Ceilings
from kopt_daemon.core.launch import LaunchConfig, Steps
from kopt_daemon.devices.backend import Backend
from kopt_daemon.devices.buffer_contents import Contents, Piece, read_piece
from kopt_daemon.devices.support_kernels import cpu_support
from kopt_daemon.devices.values import encode
from kopt_daemon.targets.cuda.runner.baseline import Baseline, LoadedOriginal, Workspace
from kopt_daemon.targets.cuda.runner.buffers import CaseBuffers, Loaded
from kopt_daemon.targets.cuda.runner.messages import Case, Comparison, Observation, Oracle, RunnerInfo, Samples
from kopt_daemon.targets.cuda.runner.probes import BufferView, Probes
from kopt_daemon.targets.cuda.runner.rounding import Boundaries, bias, truncation

if TYPE_CHECKING:
    from kopt_daemon.devices.cuda.stopwatch import Stopwatch

WHOLE_BYTES = 1 << 20
"""Of a larger output, evenly spaced pieces are read."""
_PIECES, _SAMPLES = 16, 12


class RunnerServer:
    _backend: Backend
    _stopwatch: "Stopwatch"
    _original: LoadedOriginal
    _baseline: Baseline

    def __init__(self, device: str) -> None:
        self._info = self._open_cpu() if device == "cpu" else self._open_gpu(int(device))
        # The timed case has memory of its own, so that it stays resident while small cases come and go.
        self._workspaces = {timed: Workspace(self._backend) for timed in (False, True)}
        self._scratch = Workspace(self._backend)
        self._resident: dict[bool, Baseline] = {}
        self._loaded: dict[str, Loaded] = {}

    def _open_cpu(self) -> RunnerInfo:
        from kopt_daemon.devices.cpu.backend import CpuBackend
        from kopt_daemon.devices.sandbox.confinement import confine

        self._backend = CpuBackend()
        self._probes = Probes(self._backend, self._backend.load(cpu_support()), 0)
        self._clock = time.process_time
        gaps = confine()
        return RunnerInfo(facts=CPU.model_copy(update={"unconfined": gaps}), unconfined=gaps)

    def _open_gpu(self, index: int) -> RunnerInfo:
        from kopt_daemon.devices.cuda.backend import CudaBackend, Monitor
        from kopt_daemon.devices.cuda.stopwatch import Stopwatch

        self._backend = gpu = CudaBackend(index)
        self._probes = Probes(gpu, gpu.support, gpu.facts.multiprocessors)
        self._clock = time.perf_counter
        self._stopwatch = Stopwatch(gpu)
        self._monitor = Monitor(gpu.facts.uuid)
        return RunnerInfo(
            facts=gpu.facts.model_copy(update={"driver": self._monitor.driver_version or gpu.facts.driver})
        )

    def describe(self) -> RunnerInfo:
        return self._info

    def is_shared(self) -> bool:
        """Whether another process uses the GPU."""
        return self._monitor.is_shared()

    def free_bytes(self) -> int:
        """What a new job could use: the memory held for earlier ones is given back first."""
        self._resident.clear()
        for workspace in (*self._workspaces.values(), self._scratch):
            workspace.release()
        self._probes.given.release()
        return self._backend.free_bytes()

    def ceilings(self) -> Ceilings:
        return self._stopwatch.ceilings()

    def _load(self, role: str, binary: Binary) -> Loaded:
        if previous := self._loaded.pop(role, None):
            previous.module.close()
        self._loaded[role] = Loaded(self._backend.load(binary), next(iter(binary.symbols)))
        return self._loaded[role]

    def set_original(self, original: Binary, oracle: Oracle, promoted: Binary | None) -> None:
        self._resident.clear()
        self._original = LoadedOriginal(
            self._backend, self._probes, self._clock, self._load("original", original), oracle
        )
        if oracle.reference:
            from kopt_daemon.targets.cuda.runner.reference import ReferenceTruth

            self._original.truth = ReferenceTruth(self._backend, oracle.reference, not self._info.facts.is_gpu)
        elif promoted:
            growth = 4 if Element.F16 in oracle.widened else 2
            self._original.truth = partial(self._run_promoted, self._load("truth", promoted), growth)

    def _run_promoted(self, kernel: Loaded, growth: int, buffers: CaseBuffers) -> None:
        geometry = buffers.case.launch.geometry
        shared = min(geometry.shared_bytes * growth, max(geometry.shared_bytes, self._info.facts.max_shared_bytes))
        buffers.run(kernel, geometry.model_copy(update={"shared_bytes": shared}), 0)

    def set_candidate(self, candidate: Binary) -> None:
        self._load("candidate", candidate)

    def lacks(self, case: Case) -> list[Piece]:
        """The given contents that `hold` must bring before the case can run. Only the CPU device, which cannot read
        files, has any."""
        kept = [baseline.case for timed, baseline in self._resident.items() if timed != case.timed]
        self._probes.given.trim([case, *kept])
        if (resident := self._resident.get(case.timed)) and resident.case != case:
            del self._resident[case.timed]
        for piece in self._probes.given.lacking(case) if self._info.facts.is_gpu else ():
            self.hold(piece, read_piece(piece))
        return self._probes.given.lacking(case)

    def hold(self, piece: Piece, data: bytes) -> None:
        self._probes.given.hold(piece, data)

    def run_original(self, case: Case) -> Observation:
        resident = self._resident.pop(case.timed, None)
        if resident is None or resident.case != case:
            resident = Baseline(self._original, self._workspaces[case.timed], case)
        self._baseline = self._resident[case.timed] = resident
        return resident.observation

    def run_truth(self) -> bool:
        """Completes the current case's expectations. Returns whether the original's result is near the truth."""
        if not self._baseline.outputs:
            self._baseline.keep_outputs()
        return self._baseline.near_truth

    def run_candidate(self, geometry: LaunchConfig, schedule: int) -> Comparison:
        self._baseline.buffers.fill()
        self._baseline.buffers.poison_scratch()
        self._baseline.buffers.run(self._loaded["candidate"], geometry, schedule)
        return self.compare()

    def read_after(self, case: Case, geometry: LaunchConfig, variable: str, size: int) -> bytes:
        """Runs the candidate alone, and returns the start of one of its `__device__` variables."""
        self._resident.pop(case.timed, None)
        buffers, kernel = self._original.place(self._workspaces[case.timed].work, case), self._loaded["candidate"]
        buffers.fill()
        buffers.run(kernel, geometry, 0)
        return self._backend.read(kernel.module.address_of(variable), size)

    def compare(self) -> Comparison:
        baseline = self._baseline
        difference = baseline.difference()
        if difference and self._original.oracle.compactions:
            baseline.learn_order(self._scratch)
            baseline.arrange(baseline.buffers)
            difference = baseline.difference()
        return Comparison(difference=difference)

    def audit(self) -> Comparison:
        """Judges the original's own result in the current case against the reference."""
        from kopt_daemon.targets.cuda.runner.reference import difference_from_reference

        return Comparison(difference=difference_from_reference(self._original, self._baseline, self._scratch))

    def allow_for_rounding(self, rounders: tuple[Binary, ...] = ()) -> Comparison:
        """Judges the candidate's result again, after more evidence of how well the original itself does."""
        baseline = self._baseline
        try:
            if rounders:
                baseline.learn_from_rounders(self._scratch, self._load_variants(rounders))
                if baseline.difference() is None:
                    return Comparison()
            if not baseline.is_repeatable(self._scratch):
                return Comparison(unstable=True)
            baseline.learn_more(self._scratch)
        finally:
            if baseline.case.timed:
                self._scratch.release()
        comparison = baseline.comparison()
        is_moot = comparison.difference and (baseline.is_singular() or baseline.hangs_on_near_ties(self._scratch))
        return Comparison(unstable=True) if is_moot else comparison

    def is_repeatable(self) -> bool:
        """Whether the original gives the current case's result in other thread orders too."""
        return self._baseline.is_repeatable(self._scratch)

    def _load_variants(self, variants: tuple[Binary, ...]) -> list[Loaded]:
        return [self._load(f"variant {index}", binary) for index, binary in enumerate(variants)]

    def truncation(self, strict: bool = False) -> Comparison:
        """With `strict`, any bias counts, and not only truncated results."""
        found = truncation(self._original, self._baseline)
        return Comparison(difference=found or (bias(self._original, self._baseline) if strict else None))

    def excuse_boundaries(self, variants: tuple[Binary, ...]) -> Comparison:
        boundaries = Boundaries(self._original, self._baseline, self._scratch, self._load_variants(variants))
        try:
            if boundaries.difference() is None:
                return Comparison()
        finally:
            self._scratch.release()
        return boundaries.verdict()

    def outputs_of(self, case: Case) -> dict[str, bytes]:
        """Runs the original alone."""
        buffers = self._original.place(self._scratch.work, case)
        buffers.fill()
        return self._run_and_read(buffers)

    def _run_and_read(self, buffers: CaseBuffers) -> dict[str, bytes]:
        self._original.run(buffers)
        return {name: self._read(buffers.views[name]) for name in sorted(buffers.case.outputs)}

    def _read(self, view: BufferView) -> bytes:
        if view.size <= WHOLE_BYTES:
            return self._backend.read(view.address, view.size)
        starts = (view.count * piece // _PIECES * view.element.size for piece in range(_PIECES))
        return b"".join(self._backend.read(view.address + start, WHOLE_BYTES // _PIECES) for start in starts)

    def unread_groups(self, case: Case, buffer: str, length: int) -> tuple[int, ...]:
        """The groups of `length` elements of a float input whose values change no output. A sample is tried first.

        `fmaxf` drops a NaN that it has read, so both infinities are tried too.
        """
        buffers = self._original.place(self._scratch.work, case)
        view = buffers.views[buffer]

        def run(group: int, item: bytes) -> dict[str, bytes]:
            buffers.fill()
            if item:
                count = min(length, view.count - group * length)
                self._backend.write(view.address + group * length * len(item), item * count)
            return self._run_and_read(buffers)

        def is_unread(group: int) -> bool:
            return all(run(group, encode(view.element, value)) == usual for value in (math.nan, math.inf, -math.inf))

        usual, groups = run(0, b""), -(-view.count // length)
        # Steps of the golden ratio fall in with no row length.
        sample = {int(step * 0.6180339887 % 1 * groups) for step in range(1, _SAMPLES)} | {groups - 1}
        return tuple(filter(is_unread, range(groups))) if any(map(is_unread, sample)) else ()

    def rejects_blanks(self, may_be_zeros: bool = False) -> bool:
        """Whether the current case tells the original from a kernel that does nothing, and from one that zeroes."""
        buffers = self._baseline.buffers
        buffers.fill()
        rejects_no_op = self._baseline.difference() is not None
        for name in self._baseline.outputs:
            self._backend.memset(buffers.views[name].address, 0, buffers.views[name].size)
        return rejects_no_op and (may_be_zeros or self._baseline.difference() is not None)

    def ignores_contents(self, buffer: str) -> bool:
        """Whether the original gives the current case's result even when this buffer starts out poisoned."""
        case = self._baseline.case
        poisoned = case.with_contents([buffer], Contents.POISON)
        buffers = self._original.place(self._workspaces[case.timed].work, poisoned)
        buffers.fill()
        self._original.run(buffers)
        return self._baseline.difference() is None

    def sample(self, geometries: dict[str, LaunchConfig], rounds: int, warm: bool = False) -> Samples:
        """Times each role's kernel on the current case, in alternating order, ending with the last role."""
        buffers = self._baseline.buffers
        written = self._baseline.observation.written | buffers.case.outputs | set(buffers.holders)

        def reset(kernel: Loaded, geometry: LaunchConfig) -> None:
            buffers.fill(written)
            buffers.prepare(kernel, geometry)

        roles = list(geometries)
        order = [role for left in reversed(range(rounds)) for role in (roles[::-1] if left % 2 else roles)]
        kernels = [(self._loaded[role], geometries[role]) for role in order]
        launches = [(partial(reset, *each), partial(buffers.launch, *each)) for each in kernels]
        times = self._stopwatch.time(launches, [(view.address, view.size) for view in buffers.views.values() if warm])
        buffers.finish(self._loaded[roles[-1]])
        series = []
        for role, geometry in geometries.items():
            workspace = geometry.workspace if isinstance(geometry, Steps) else ()
            allocating = self._stopwatch.allocation_us(tuple(each.size for each in workspace))
            series.append(tuple(t + allocating for t, timed in zip(times, order, strict=True) if timed == role))
        return Samples(microseconds=tuple(series), notes=self._monitor.disturbances())
