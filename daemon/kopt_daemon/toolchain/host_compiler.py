"""The host's C++ compiler, and what it builds only once."""

import fcntl
import functools
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from kopt_daemon.core.base import digest
from kopt_daemon.core.cache import drafted, mark_used
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.home import state_folder
from kopt_daemon.toolchain.process import ProcessResult, raise_if_killed, run_compiler

EMULATION = Path(__file__).with_name("emulation")
_TIME_LIMIT_S = 120
_ERROR = re.compile(r"^\S.*?\b(?:error: |undefined (?:reference|symbol))")
_INSTALL = "Install g++ 11 or later, or set CXX to one."

COMMON_FLAGS = "-w -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti -fno-stack-protector -U_FORTIFY_SOURCE"


class BuildError(Exception):
    """The compiler or the linker refused. The message is its output."""


@dataclass(frozen=True)
class HostCompiler:
    command: tuple[str, ...]
    version: str

    def run(self, *arguments: str | Path) -> None:
        result = _capture([*self.command, *map(str, arguments)])
        raise_if_killed(self.command[0], result.status, result.output)
        if result.status:
            raise BuildError(result.output)

    def key(self, *parts: str) -> str:
        return digest(*self.command, self.version, _emulation_digest(), *parts)

    def runtime(self) -> Path:
        flags = f"{COMMON_FLAGS} -std=c++17 -O2 -fno-strict-aliasing".split()
        return self.build_once("runtime.o", [*flags, "-c", str(EMULATION / "runtime" / "runtime.cpp")])

    def prelude(self, flags: list[str]) -> Path:
        """The device header, precompiled for programs that use `flags`."""
        arguments = [*flags, "-x", "c++-header", str(EMULATION / "device" / "device.h")]
        return self.build_once("device.h.gch", arguments).with_suffix("")

    @property
    def major(self) -> int:
        return int(found[1]) if (found := re.search(r"\) (\d+)\.", self.version)) else 0

    def build_once(self, name: str, arguments: list[str], *key: str) -> Path:
        """`key` stands for sources other than the CPU device's."""
        target = state_folder("cache", "cpu", self.key(*arguments, *key)) / name
        if mark_used(target):
            return target
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                try:
                    with drafted(target) as draft:
                        self.run(*arguments, "-o", draft)
                except BuildError as error:
                    cause = f"{self.command[0]} cannot build kopt's {name}: {first_error(str(error))}"
                    raise UnavailableError(f"{cause}. {_INSTALL}") from None
        return target


def find_compiler(user: str = "The CPU device") -> HostCompiler:
    """Never clang: it does not check the alignment of a struct's copy, so a misaligned float4 would pass."""
    for command in (shlex.split(os.environ.get("CXX", "")), ["g++"]):
        if command and (path := shutil.which(command[0])):
            compiler = _identify((path, *command[1:]))
            if "clang" not in compiler.version:
                return compiler
    raise UnavailableError(f"{user} needs GCC's C++ compiler, and none was found. {_INSTALL}")


def first_error(log: str) -> str:
    lines = log.strip().splitlines() or ["no message"]
    return next((line for line in lines if _ERROR.search(line)), lines[0]).strip()


@functools.cache
def _identify(command: tuple[str, ...]) -> HostCompiler:
    """Its version, which keys the cache, names the processor too: x86 and Arm nodes may share a home folder."""
    return HostCompiler(command, _capture([*command, "--version"]).output + os.uname().machine)


@functools.cache
def _emulation_digest() -> str:
    return digest(*(path.read_bytes() for path in sorted(EMULATION.rglob("*")) if path.is_file()))


def _capture(command: list[str]) -> ProcessResult:
    try:
        return run_compiler(command, _TIME_LIMIT_S)
    except OSError as error:
        reason = f"no result after {_TIME_LIMIT_S} s" if isinstance(error, TimeoutError) else error.strerror
        raise UnavailableError(f"The C++ compiler {command[0]} failed to run: {reason}. {_INSTALL}") from None
