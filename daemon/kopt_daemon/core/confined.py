"""Runs a project's own command in the sandbox: it can read the project and write a scratch folder, and has no GPU."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.home import child_environment

OUTPUT_FILE = "output.txt"
_MOST_OUTPUT_BYTES = 8 << 20


class ConfinedCommand(Frozen):
    words: tuple[str, ...]
    folder: str
    project: str
    """What it may read, less hidden files and keys."""
    scratch: str
    seconds: float
    variables: dict[str, str] = {}


class CommandEnding(NamedTuple):
    status: int | None
    """Negative for a signal; None if it ran out of time."""
    output: str


def run_confined(command: ConfinedCommand) -> CommandEnding:
    """Raises `UnavailableError`, and runs nothing, on a system that cannot confine it."""
    supervisor = [sys.executable, "-P", "-m", "kopt_daemon.devices.sandbox.supervisor"]
    done = subprocess.run(
        supervisor, input=command.model_dump_json(), capture_output=True, encoding="utf-8", env=child_environment()
    )
    if done.returncode:
        raise UnavailableError(f"kopt cannot run `{Path(command.words[0]).name}` in its sandbox: {done.stderr[-300:]}")
    with Path(command.scratch, OUTPUT_FILE).open("rb") as output:
        return CommandEnding(
            int(done.stdout) if done.stdout else None, output.read(_MOST_OUTPUT_BYTES).decode(errors="replace")
        )
