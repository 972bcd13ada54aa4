"""Finds CUDA's tools, and runs one so that nothing it starts outlives the call or kopt itself."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any

from kopt_daemon.core.errors import KilledError
from kopt_daemon.core.home import child_environment, expanded
from kopt_daemon.core.machine import raise_if_disk_is_full

# Leads the tool's process group, and kills it when its stdin closes, as it does when kopt dies. A parent-death
# signal would not do: it reaches one process, and ncu is a shell script that starts a launcher that starts the target.
_WATCHDOG = ("/bin/sh", "-c", "read _; kill -s KILL 0")
_MERGED_OUTPUT: dict[str, Any] = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT}
# How g++, clang, nvcc and the shell under nvcc say that one of their own children was killed.
_CHILD_KILLED = re.compile(
    r"^(Killed|\S+: (fatal )?error: (Killed signal|unable to execute command: Killed).*|nvcc error.* signal 9\b.*)$",
    re.M,
)


@dataclass(frozen=True)
class ProcessResult:
    status: int
    output: str
    """stdout and stderr together: NVIDIA's tools write their messages to either."""


def find_tool(name: str) -> str | None:
    """The path of a CUDA program: in the toolkit that the environment names, on PATH, or in a usual place."""
    found = shutil.which(name, path=os.pathsep.join(map(str, _tool_folders())))
    return str(Path(found).absolute()) if found else None


def raise_if_killed(compiler: str, status: int, log: str) -> None:
    """Keeps a compiler that was killed, or could not write, from reading as one that refused the code."""
    if -status in (signal.SIGKILL, signal.SIGTERM) or (status and _CHILD_KILLED.search(log)):
        raise KilledError(f"{compiler} was killed, as happens when the machine is out of memory. Free some.")
    if status:
        raise_if_disk_is_full(log)


def _tool_folders() -> Iterator[Path]:
    yield from (Path(root, "bin") for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.environ.get(name)))
    yield from (Path(folder) for folder in os.get_exec_path() if folder)
    yield from (Path(folder, "nvidia", "cu13", "bin") for folder in sys.path if folder)
    yield from (Path("/usr/local/cuda/bin"), Path("/opt/cuda/bin"))
    yield from sorted(Path("/opt/nvidia/nsight-compute").glob("*"), reverse=True)


async def run_tool(command: Sequence[str], timeout: float, folder: Path | None = None) -> ProcessResult:
    """Runs a command in `folder`. Raises `TimeoutError`; that, or a cancellation, kills all that it started."""
    async with started(command, **_MERGED_OUTPUT, cwd=folder, env=_environment()) as tool, asyncio.timeout(timeout):
        output, _ = await tool.communicate()
        return ProcessResult(await tool.wait(), output.decode(errors="replace"))


@asynccontextmanager
async def started(command: Sequence[str], **options: Any) -> AsyncIterator[asyncio.subprocess.Process]:
    """A process that is killed at the block's end, with all that it started."""
    watchdog = await asyncio.create_subprocess_exec(
        *_WATCHDOG, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, env={}, process_group=0
    )
    children = [watchdog]
    try:
        children.append(await asyncio.create_subprocess_exec(*command, **options, process_group=watchdog.pid))
        yield children[-1]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(watchdog.pid, signal.SIGKILL)
        # Waiting frees the GPU before the caller gives up its lock; the limit is for a process stuck in the driver.
        await asyncio.wait([asyncio.create_task(child.wait()) for child in children], timeout=5)


def run_compiler(
    command: Sequence[str], timeout: float, folder: Path | None = None, variables: Mapping[str, str] = {}
) -> ProcessResult:
    """`run_tool` for callers with no event loop. A compiler is a driver, whose children do the work."""
    environment = {**child_environment(), **variables}
    with subprocess.Popen(_WATCHDOG, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, env={}, process_group=0) as watchdog:
        try:
            done = subprocess.run(
                command, **_MERGED_OUTPUT, cwd=folder, env=environment, timeout=timeout, process_group=watchdog.pid
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
        finally:
            os.killpg(watchdog.pid, signal.SIGKILL)
    return ProcessResult(done.returncode, done.stdout.decode(errors="replace"))


def _environment() -> dict[str, str]:
    """Relative paths would break in another working folder."""
    environment = child_environment()
    for name in {"PYTHONPATH", "KOPT_HOME"} & {name for name, value in environment.items() if value}:
        paths = environment[name].split(os.pathsep)
        environment[name] = os.pathsep.join(str(expanded(path).absolute()) for path in paths)
    return environment
