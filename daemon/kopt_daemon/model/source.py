"""Source text, the kernels in it, and edits to it."""

from kopt_daemon.model.base import Frozen


class Source(Frozen):
    """A file's decoded text, with its own line ends and no BOM. It may be newer than the file on disk."""

    path: str
    text: str


class Span(Frozen):
    """A half-open range of `Source.text`, in characters."""

    start: int
    end: int


class Project(Frozen):
    """What the user's settings say about compiling; compile_commands.json comes first."""

    root: str | None = None
    flags: tuple[str, ...] = ()


class Parameter(Frozen):
    name: str
    type: str


class Kernel(Frozen):
    """A `__global__` definition. A template is one kernel."""

    file: str
    name: str
    qualified_name: str
    line: int
    """The 1-based line of the name."""
    name_span: Span
    span: Span
    """The whole definition, from its template header to its closing brace."""
    parameters: tuple[Parameter, ...]
    template_parameters: tuple[Parameter, ...] = ()
    project: Project = Project()
    """The settings that it was found under: their flags decide which `#if` branches are active."""


class TextEdit(Frozen):
    span: Span
    text: str


class FileChange(Frozen):
    """One file before and after a change."""

    path: str
    before: str
    after: str
