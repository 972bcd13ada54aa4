"""What a search on Python code works on. A run keeps it whole, so it resumes whatever became of the files."""

from kopt_daemon.model.base import Frozen, digest
from kopt_daemon.model.python import ENTRY_NAMES, PythonEntry, PythonOptions, PythonProblem
from kopt_daemon.model.source import Source


class PythonTarget(Frozen):
    problem: PythonProblem
    submission: PythonEntry | None = None
    """The user's own solution. With one, it is what a candidate must beat, and what the result replaces."""
    options: PythonOptions = PythonOptions()
    output: str
    """The file that a result is meant for."""
    gpu: str = ""
    """The user's words for the GPU to write for, which prompts give in place of what was measured here."""

    @property
    def entry_name(self) -> str:
        return self.submission.name if self.submission else ENTRY_NAMES.get(self.problem.kind, self.problem.function)

    @property
    def original(self) -> Source:
        return self.submission.source if self.submission else self.problem.reference

    @property
    def key(self) -> str:
        """The same for the same code and test, wherever their files are."""
        cases = self.problem.model_dump_json(include={"function", "tests", "benchmarks", "inputs"})
        return digest(self.problem.reference.text, self.original.text, cases)

    def entry(self, text: str) -> PythonEntry:
        modules = self.submission.modules if self.submission else {}
        path = self.submission.source.path if self.submission else self.output
        return PythonEntry(source=Source(path=path, text=text), name=self.entry_name, modules=modules)
