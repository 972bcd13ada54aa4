"""The trials of a Python target."""

from kopt_daemon.executors.base import Executor
from kopt_daemon.model.base import digest
from kopt_daemon.model.errors import InputError, KilledError, UnavailableError
from kopt_daemon.model.outcome import Outcome
from kopt_daemon.model.python import PythonEntry
from kopt_daemon.model.python_target import PythonTarget
from kopt_daemon.model.run import Version
from kopt_daemon.model.source import FileChange, Project, Source
from kopt_daemon.optimize.journal import Journal
from kopt_daemon.optimize.trials import Origin, Trials


class PythonTrials(Trials[PythonEntry]):
    def __init__(self, target: PythonTarget, executor: Executor, journal: Journal) -> None:
        super().__init__(target.original, Project(), journal, executor.width)
        self.target = target
        self.executor = executor
        self._options = target.options.model_copy(update=journal.settings.model_dump(include={"epsilon", "aggregator"}))

    def changes(self, version: Version) -> tuple[FileChange, ...]:
        """A problem is the test, and is never edited: its solution is a new file."""
        if self.target.submission:
            return super().changes(version)
        return (FileChange(path=self.target.output, before="", after=version.text),)

    async def screen(self, source: Source, origin: Origin) -> Version:
        async with self._device:
            return self.journal.find(source) or await self._add(source, await self.build(source), origin, True)

    async def _build(self, source: Source) -> PythonEntry:
        return self.target.entry(source.text)

    def _identify(self, built: PythonEntry) -> tuple[Source, str]:
        return self.source.edited(built.source.text), digest(self.target.key, built.source.text)

    async def _judge(self, built: PythonEntry, screening: bool) -> Outcome:
        # Until there is an offer any gain wins, so timing torch.compile now spares the winner a second trial.
        return await self._gate(built, screening, compiled=not screening and self.journal.run.offer is None)

    async def _judge_winner(self, built: PythonEntry, version: Version) -> Version:
        known = version.outcome
        if known and not known.screening and (self.journal.run.offer is None or not self._options.compiled):
            return version
        return version.model_copy(update={"outcome": await self._gate(built, screening=False, compiled=True)})

    async def _gate(self, entry: PythonEntry, screening: bool, compiled: bool) -> Outcome:
        problem, old = self.target.problem, self.target.submission
        options = self._options.model_copy(
            update={"screening": screening, "compiled": compiled and self._options.compiled}
        )
        try:
            return await self.executor.judge_python(problem, entry, options, old)
        except KilledError:
            raise
        except (InputError, UnavailableError) as error:
            await self.check_original()
            return Outcome(verdict="invalid", reason=f"It could not be run here: {error}", device=self.executor.facts)

    async def check_original(self) -> None:
        """Raises if the trouble is the device's, the problem's or the user's own submission's, which ends the run."""
        plain = self._options.model_copy(update={"screening": True, "compiled": False})
        await self.executor.bench_python(self.target.problem, self.target.submission, plain)
