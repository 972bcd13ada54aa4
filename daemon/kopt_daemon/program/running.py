"""Runs one of the user's commands to its end, with no input, and keeps its output."""

import asyncio
import os
import shlex
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, STDOUT

from kopt_daemon.core.errors import InputError, Remedy
from kopt_daemon.core.known_keys import without_keys
from kopt_daemon.toolchain.process import started
from kopt_daemon.workload.capture.recording import describe_exit, user_environment

MOST_OUTPUT_BYTES = 16 << 20
_SHOWN_LINES, _SHOWN_CHARACTERS = 20, 3000


@dataclass(frozen=True)
class Finished:
    failure: str | None
    """How it ended, unless it ended well."""
    output: str
    """The end of stdout and stderr together, with no key: one that a message cut short would not be recognized."""
    seconds: float
    timed_out: bool = False

    @property
    def last_lines(self) -> str:
        lines = self.output[-_SHOWN_CHARACTERS:].strip().splitlines()[-_SHOWN_LINES:]
        return "".join(["Its last output:", *(f"\n  {line}" for line in lines)]) if lines else "It printed nothing."

    def require_success(self, fix: str) -> None:
        if self.failure:
            if self.timed_out:
                error = InputError(f"{self.failure}. {self.last_lines}\n")
                raise error.advise(Remedy.SECONDS, "If it needs longer, raise --max-seconds.")
            raise InputError(f"{self.failure}. {fix} {self.last_lines}")


def shown(command: Sequence[str]) -> str:
    """As the user wrote it, but with no key."""
    words = list(map(without_keys, command))
    return words[2] if len(words) == 3 and words[:2] == ["sh", "-c"] else shlex.join(words)


async def run_command(command: Sequence[str], folder: Path, seconds: float, variables: Mapping[str, str]) -> Finished:
    environment = user_environment() | {"PWD": str(folder), **variables}
    name, begun, timed_out = f"{shown(command):.120}", time.monotonic(), False
    with tempfile.TemporaryFile() as output:
        streams = {"stdin": DEVNULL, "stdout": output, "stderr": STDOUT}
        try:
            async with started(command, **streams, cwd=folder, env=environment) as process, asyncio.timeout(seconds):
                failure, ended = describe_exit(name, await process.wait()), time.monotonic()
        except TimeoutError:
            failure, ended, timed_out = f"`{name}` did not end within {seconds:.0f} s", time.monotonic(), True
        except OSError as error:
            fix = f"Write `./{command[0]}`." if (folder / command[0]).is_file() and "/" not in command[0] else ""
            raise InputError(f"`{command[0]}` cannot be run: {error.strerror}.", fix or "Check its path.") from None
        output.seek(max(output.seek(0, os.SEEK_END) - MOST_OUTPUT_BYTES, 0))
        return Finished(failure, without_keys(output.read().decode(errors="replace")), ended - begun, timed_out)
