"""Source text, the kernels in it, and edits to it."""

from collections.abc import Iterable

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.known_keys import with_keys_of
from kopt_daemon.core.launch import LaunchSequence


class Source(Frozen):
    """A file's decoded text, with its own line ends and no BOM. It may be newer than the file on disk."""

    path: str
    text: str
    others: tuple["Source", ...] = ()
    """Other files of the same version, whose texts stand in for the disk's: those that use the kernel in hand."""

    def edited(self, text: str | None = None, others: Iterable["Source"] = ()) -> "Source":
        """With a new text for this file, and for any of its others."""
        texts = {other.path: other.text for other in others}
        kept = tuple(Source(path=other.path, text=texts.get(other.path, other.text)) for other in self.others)
        return Source(path=self.path, text=self.text if text is None else text, others=kept)

    def views(self) -> tuple["Source", ...]:
        """This source, then each of its others as a source whose others are the rest."""
        files = (Source(path=self.path, text=self.text), *self.others)
        rests = (tuple(file for file in files if file is not other) for other in self.others)
        return (self, *(Source(path=o.path, text=o.text, others=r) for o, r in zip(self.others, rests, strict=True)))

    def changes_to(self, edited: "Source") -> tuple["FileChange", ...]:
        """One for every file, this one first. An unchanged file is still part of what was verified."""
        texts = {file.path: file.text for file in (edited, *edited.others)}
        files = (self, *self.others)
        return tuple(FileChange(path=f.path, before=f.text, after=texts.get(f.path, f.text)) for f in files)


class Span(Frozen):
    """A half-open range of `Source.text`, in characters."""

    start: int
    end: int


class KernelTable(Frozen):
    """A `[kernels.NAME]` table of `kopt.toml`."""

    name: str
    file: str | None = None
    """The real path of the only file that it is about."""
    line: int
    annotations: tuple[tuple[str, int], ...]
    """Each as after `// kopt:`, with its line."""


class ProjectSettings(Frozen):
    """What `kopt.toml` says about compiling and launching."""

    path: str
    flags: tuple[str, ...] = ()
    """Every other source of flags wins over these. Their paths start from the file's folder."""
    kernels: tuple[KernelTable, ...] = ()


class Project(Frozen):
    """What the user's settings say about compiling."""

    root: str | None = None
    flags: tuple[str, ...] = ()
    """compile_commands.json wins over these."""
    overrides: tuple[str, ...] = ()
    """Flags from the command line, which win over compile_commands.json."""
    settings: ProjectSettings | None = None
    sequence: LaunchSequence | None = None
    """Set by the fusion of a program's launches, for the text that it hands to the gate."""


class TranslationUnit(Frozen):
    """A file as nvcc would build it whole."""

    path: str
    text: str
    flags: tuple[str, ...]
    headers: tuple[str, ...]
    """The project's files that it includes."""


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

    def with_keys_of(self, current: str) -> "FileChange":
        """For a stored change, which holds no key, of a file that does."""
        before, after = (with_keys_of(current, text) for text in (self.before, self.after))
        return FileChange(path=self.path, before=before, after=after)
