"""A run's trials. Every candidate is built, judged, stored and reported here, and only here becomes an offer."""

import asyncio
import math
import re
import time
from dataclasses import asdict, dataclass, field

from kopt_daemon.analysis.ledger import block_fits
from kopt_daemon.executors.base import Executor
from kopt_daemon.model.base import digest
from kopt_daemon.model.build import Build, Prepared
from kopt_daemon.model.errors import InputError, KoptError, UnavailableError
from kopt_daemon.model.events import Progress
from kopt_daemon.model.launch import DEFAULT_SHARED_BYTES, Geometry
from kopt_daemon.model.outcome import GateOptions, Outcome
from kopt_daemon.model.run import Author, Offer, Version
from kopt_daemon.model.shape import Shape
from kopt_daemon.model.source import Source
from kopt_daemon.optimize.journal import Journal, gain
from kopt_daemon.source.rewrite import add_shared_opt_in
from kopt_daemon.trial.binding import geometry_of

_LINE_INFORMATION = re.compile(r"(?m)^\s*(\.loc|\.file|//).*\n|\.section\s+\.debug[\s\S]*")


@dataclass(frozen=True)
class Origin:
    """Where a candidate came from; these become its version's fields."""

    author: Author
    method: str
    parent: int = 0
    round: int = 0
    reasoning: str = ""
    parameters: dict[str, str] = field(default_factory=dict)


class Trials:
    def __init__(self, original: Prepared, executor: Executor, journal: Journal) -> None:
        self.original = original
        self.executor = executor
        self.journal = journal
        # The CPU device may have no timed shape, yet launches still need one to be told apart.
        any_shape = dict.fromkeys(original.builds[0].plan.dimensions, 64)
        self.shapes = [timed.shape for timed in journal.shapes] or [any_shape]
        self._builds: dict[Source, Prepared | Outcome] = {original.source: original}
        self._by_binary = {self._identity(original): 0}
        # Compiles run side by side, but each card takes one trial at a time.
        self._device = asyncio.Semaphore(executor.width)
        self._confirming = asyncio.Lock()

    def source_of(self, version: Version) -> Source:
        return self.original.source.edited(version.text, version.others)

    async def build(self, source: Source) -> Prepared | Outcome:
        if source not in self._builds:
            built = await self._prepare(source)
            if isinstance(built, Prepared) and self._needs_opt_in(built):
                opted_in = await asyncio.to_thread(add_shared_opt_in, built.source, built.kernel)
                built = await self._prepare(opted_in)
            self._builds[source] = built
        return self._builds[source]

    async def screen(self, source: Source, origin: Origin, deadline: float = math.inf) -> Version | None:
        """A first look, or the earlier version that is the same program. None if it cannot be launched, or once
        the deadline has passed."""
        if known := self.journal.find(source):
            return known
        try:
            async with asyncio.timeout(None if math.isinf(deadline) else deadline - time.monotonic()):
                built = await self.build(source)
        except TimeoutError:
            return None
        async with self._device:
            if time.monotonic() > deadline or (isinstance(built, Prepared) and not self._fits(built)):
                return None
            if isinstance(built, Prepared) and (twin := self._by_binary.get(self._identity(built))) is not None:
                return self.journal.versions[twin]
            return await self._add(source, built, origin, screening=True)

    async def verify(self, source: Source, origin: Origin) -> Version:
        """The whole gate but the sanitizer, whose seconds only a winner is worth."""
        built = await self.build(source)
        known = self.journal.find(built.source if isinstance(built, Prepared) else source)
        if known and known.outcome and not known.outcome.screening:
            return known
        async with self._device:
            return await self._add(source, built, origin, screening=False)

    async def confirm(self, version: Version, margin: float = 0.0) -> Version:
        """Offers a version if it passes the whole gate, builds, and beats the standing offer by `margin` more
        than the user's epsilon. Returns it with its final outcome."""
        async with self._confirming:
            if not self.beats_offer(version, margin):
                return version
            self.journal.report(Progress(message=f"Verifying v{version.number} in full: {version.method}"))
            source = self.source_of(version)
            outcome = await self._final_outcome(source)
            version = version.model_copy(update={"outcome": outcome})
            await self.journal.record(version)
            if outcome.verdict in ("faster", "correct") and self.beats_offer(version, margin):
                fields = version.model_dump(include={"author", "method", "reasoning"})
                fields |= {"changes": self.original.source.changes_to(source), "project": self.original.project}
                await self.journal.offer(Offer(version=version.number, outcome=outcome, **fields))
            return version

    def beats_offer(self, version: Version, margin: float = 0.0) -> bool:
        offer = self.journal.run.offer
        if version.outcome and version.outcome.verdict == "correct":
            # Nothing can rank untimed versions, except that a model's rewrite goes further than a tuned launch.
            return offer is None or (offer.author, version.author) == ("tuner", "model")
        return gain(version) > self.journal.speedup * (1 + self.journal.settings.epsilon + margin)

    async def _prepare(self, source: Source) -> Prepared | Outcome:
        try:
            return await self.executor.prepare_candidate(self.original, source.text, source.others)
        except KoptError as error:
            # The original built, so a compiler that crashes or hangs now is this candidate's doing.
            return Outcome(verdict="invalid", reason=f"It could not be built: {error}")

    async def _final_outcome(self, source: Source) -> Outcome:
        built = await self.build(source)
        if isinstance(built, Outcome):
            return built
        async with self._device:
            outcome, broken = await asyncio.gather(
                self._judge(built, sanitizer=self.journal.settings.sanitizer, screening=False),
                self.executor.breaks_build(self.original, source),
            )
        return Outcome(verdict="invalid", reason=broken) if broken and not outcome.rejected else outcome

    async def _add(self, source: Source, built: Prepared | Outcome, origin: Origin, screening: bool) -> Version:
        if isinstance(built, Outcome):
            outcome, fingerprint = built, None
        else:
            outcome = await self._judge(built, sanitizer=False, screening=screening)
            source, fingerprint = built.source, built.builds[0].fingerprint
            self._by_binary.setdefault(self._identity(built), len(self.journal.versions))
        number = len(self.journal.versions)
        version = Version(
            number=number,
            text=source.text,
            others=source.others,
            fingerprint=fingerprint,
            outcome=outcome,
            **asdict(origin),
        )
        await self.journal.record(version)
        return version

    async def _judge(self, candidate: Prepared, sanitizer: bool, screening: bool) -> Outcome:
        settings = self.journal.settings
        options = GateOptions(
            shapes=self.journal.shapes,
            epsilon=settings.epsilon,
            aggregator=settings.aggregator,
            sanitizer=sanitizer,
            screening=screening,
        )
        try:
            return await self.executor.judge(self.original, candidate, options)
        except (InputError, UnavailableError) as error:
            # Raises again if the trouble is the device's or the original's, which ends the run.
            plain = options.model_copy(update={"sanitizer": False, "screening": True})
            await self.executor.judge(self.original, self.original, plain)
            return Outcome(verdict="invalid", reason=f"It could not be run here: {error}")

    def _fits(self, built: Prepared) -> bool:
        geometry, used = self._geometries(built)[0], built.builds[0].binary.resources
        if geometry is None:
            return self._geometries(self.original)[0] is None
        shared = geometry.shared_bytes + used.shared_bytes
        return block_fits(built.arch, math.prod(geometry.block), shared, used.registers)

    def _needs_opt_in(self, built: Prepared) -> bool:
        dynamic = max((geometry.shared_bytes for geometry in self._geometries(built) if geometry), default=0)
        return dynamic > 0 and dynamic + built.builds[0].binary.resources.shared_bytes > DEFAULT_SHARED_BYTES

    def _identity(self, built: Prepared) -> str:
        """The same for two texts that compile to the same instructions and launch them alike."""
        code = (_LINE_INFORMATION.sub("", build.binary.ptx) or build.binary.image for build in built.builds)
        return digest(*code, *map(str, self._geometries(built)))

    def _geometries(self, built: Prepared) -> list[Geometry | None]:
        return [_geometry(build, shape) for build in built.builds for shape in self.shapes]


def _geometry(build: Build, shape: Shape) -> Geometry | None:
    """None where CUDA would refuse the launch."""
    try:
        return geometry_of(build, shape)
    except InputError:
        return None
