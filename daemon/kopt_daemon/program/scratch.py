"""A copy of the project to build and run in, so that the user's own tree stays as it is."""

import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from kopt_daemon.core.errors import InputError, LimitError
from kopt_daemon.core.home import home_path
from kopt_daemon.core.source import FileChange
from kopt_daemon.program.running import Finished, run_command
from kopt_daemon.source.text.files import read_source, write_changes
from kopt_daemon.workload.capture.recording import user_environment

MOST_BYTES, MOST_FILES = 20 << 30, 500_000
_LINKED_FOLDERS = {".git", ".hg", "node_modules"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_COMPILED = (".cu", ".cpp", ".cc", ".cxx", ".c")
_BUILT = (".so", ".a", ".o", ".cubin", ".ptx", ".fatbin")
_BUILD_FILE = re.compile(r"(?:GNU)?[Mm]akefile.*|CMakeCache\.txt|link\.txt|.*\.(?:mk|make|ninja|cmake|rsp|d|sh)")

Stamps = dict[str, tuple[int, int]]


class ScratchCopy:
    """The copy lies under `place` at the project's own path, among links to all that lies around the project."""

    def __init__(self, root: Path, place: Path) -> None:
        self.root, self.place = root, place
        self.top = place / root.relative_to("/")

    def fill(self, source: Path) -> None:
        """Copies `source`: the project, or another copy of it. Its sources count as new, so that they are built."""
        entries = list(_limited(source, _entries(source, skipped=(home_path(), self.place.parent))))
        self.top.mkdir(parents=True)
        for above in self.root.parents:
            with suppress(OSError):
                for name in (each.name for each in above.iterdir()):
                    with suppress(FileExistsError):
                        (self.place / above.relative_to("/") / name).symlink_to(above / name)
        for path, status in entries:
            with suppress(FileNotFoundError, PermissionError):  # A build that needs the file names it.
                self._copy(path, status, source)

    def _copy(self, path: Path, status: os.stat_result | None, source: Path) -> None:
        copy = self.top / path.relative_to(source)
        if status is None:
            copy.symlink_to(path)
        elif stat.S_ISDIR(status.st_mode):
            copy.mkdir()
        elif stat.S_ISLNK(status.st_mode):
            target = path.readlink()
            copy.symlink_to(self.top / target.relative_to(source) if target.is_relative_to(source) else target)
        elif stat.S_ISREG(status.st_mode):
            (shutil.copy if path.suffix in _COMPILED else shutil.copy2)(path, copy)
            copy.chmod(status.st_mode | stat.S_IWUSR)
            # CMake and configure write the project's path into what they generate.
            if _BUILD_FILE.fullmatch(path.name) and (text := copy.read_bytes()) != (moved := self._moved(text, source)):
                copy.write_bytes(moved)
                os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))  # Else it would look freshly configured.

    def _moved(self, text: bytes, source: Path) -> bytes:
        """With the copy's path for that of `source`, also where a linked folder above it spells that otherwise."""

        def moved(path: re.Match[bytes]) -> bytes:
            return bytes(self.top) if Path(os.fsdecode(path[0])).resolve() == source.resolve() else path[0]

        exact, name = (re.escape(os.fsencode(each)) for each in (source, source.name))
        whole = rb"(?:(?<![\w./-])|(?<=-[A-Za-z])|(?<=-isystem))(?:%s|(?:/[\w.+@-]+)*?/%s)(?![\w.-])" % (exact, name)
        return text if b"\0" in text else re.sub(whole, moved, text)

    def copy_of(self, path: str | Path) -> Path:
        return self.top / Path(path).relative_to(self.root)

    def as_in_project(self, text: str) -> str:
        """With each path in the copy as the path that it stands for."""
        return text.replace(f"{self.place}/", "/")

    async def run(
        self, command: Sequence[str], folder: str, seconds: float, variables: Mapping[str, str] = {}
    ) -> Finished:
        def moved(text: str) -> str:
            return os.fsdecode(self._moved(os.fsencode(text), self.root))

        words, inherited = list(map(moved, command)), user_environment()
        paths = {name: moved(value) for name, value in inherited.items() if name not in ("PWD", "HOME", "KOPT_HOME")}
        # PyTorch caches an extension by its name, so two copies would rebuild it in turn.
        own = {**paths, "TORCH_EXTENSIONS_DIR": f"{self.place}.torch", **variables}
        done = await run_command(words, self.copy_of(folder), seconds, own)
        failure = done.failure and self.as_in_project(done.failure)
        return Finished(failure, self.as_in_project(done.output), done.seconds, done.timed_out)

    def stamps(self) -> Stamps:
        """Each file's time and size, by its path in the project."""
        files = ((path, status) for path, status in _entries(self.top) if status and stat.S_ISREG(status.st_mode))
        return {str(path.relative_to(self.top)): (status.st_mtime_ns, status.st_size) for path, status in files}

    def shared_stamps(self) -> Stamps:
        """The same for the programs and libraries that the copy only links to, and so shares with the user."""
        found: Stamps = {}
        links = (path.resolve() for path, status in _entries(self.top) if status and stat.S_ISLNK(status.st_mode))
        for target in {each for each in links if not each.is_relative_to(self.top) and each != home_path()}:
            inside = (Path(folder, name) for folder, _, names in os.walk(target) for name in names)
            for path in () if target.name in _LINKED_FOLDERS else (target, *islice(inside, MOST_FILES)):
                with suppress(OSError):
                    status = path.stat()
                    if stat.S_ISREG(status.st_mode) and (status.st_mode & stat.S_IXUSR or path.suffix in _BUILT):
                        found[str(path)] = status.st_mtime_ns, status.st_size
        return found

    def changed_since(self, stamps: Stamps) -> list[str]:
        return sorted(name for name, stamp in self.stamps().items() if stamps.get(name) != stamp)

    def write(self, texts: Mapping[str, str]) -> None:
        """Every source then counts as new, since many Makefiles do not list a source's headers."""
        copies = {str(self._own_file(path)): text for path, text in texts.items()}
        write_changes([FileChange(path=at, before=read_source(at).text, after=text) for at, text in copies.items()])
        for name in (name for name in self.stamps() if name.endswith(_COMPILED)):
            (self.top / name).touch()

    def holds(self, path: str) -> bool:
        """Whether writing the project's file here leaves the user's own alone."""
        real = Path(path).resolve()
        return real.is_relative_to(self.root) and self.copy_of(real).resolve().is_relative_to(self.top)

    def _own_file(self, path: str) -> Path:
        if not self.holds(path):
            raise InputError(f"{path} lies outside {self.root}, which is all that kopt copies.")
        return self.copy_of(Path(path).resolve())


def _entries(folder: Path, skipped: Sequence[Path] = ()) -> Iterator[tuple[Path, os.stat_result | None]]:
    """Each folder before what it holds. What is linked instead of copied has no status."""
    pending = [folder]
    while pending:
        with suppress(OSError):
            for path in pending.pop().iterdir():
                status = path.lstat()
                if not stat.S_ISDIR(status.st_mode):
                    yield path, status
                elif path.name in _LINKED_FOLDERS or path in skipped or _is_environment(path):
                    yield path, None
                else:
                    pending.append(path)
                    yield path, status


def _is_environment(folder: Path) -> bool:
    return any(os.path.lexists(folder / mark) for mark in _ENVIRONMENT_MARKS)


def _limited(
    source: Path, entries: Iterator[tuple[Path, os.stat_result | None]]
) -> Iterator[tuple[Path, os.stat_result | None]]:
    size = 0
    for count, (path, status) in enumerate(entries):
        size += status.st_size if status else 0
        if size > MOST_BYTES or count >= MOST_FILES:
            raise LimitError(
                f"{source} holds over {MOST_BYTES >> 30} GiB or {MOST_FILES:,} files, which is too much to copy.",
                "Move data out of it and link to that, or give no build command for a projected gain.",
            )
        yield path, status
