"""Starts the `ConfinedCommand` on stdin, prints its exit status, and ends all that it started."""

import math
import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from kopt_daemon.core.confined import OUTPUT_FILE, ConfinedCommand
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.machine import memory_limit
from kopt_daemon.devices.sandbox.confinement import limit_memory, without_secrets
from kopt_daemon.devices.sandbox.isolation import SandboxConfig, isolate

_MOST_MEMORY_BYTES, _MOST_FILE_BYTES = 8 << 30, 1 << 30


def main() -> None:
    command = ConfinedCommand.model_validate_json(sys.stdin.buffer.read())
    readable = tuple(map(str, without_secrets(Path(command.project))))
    config = SandboxConfig(
        scratch=command.scratch, cache=command.scratch, readable=readable, confined=True, arch="", gpu=False
    )

    def confine() -> None:
        memory = min(_MOST_MEMORY_BYTES, memory_limit() // 2)
        # The limit on processor time ends it even if this process is killed.
        seconds = math.ceil(command.seconds) * (os.cpu_count() or 1) + 1
        limit_memory(
            {resource.RLIMIT_DATA: memory, resource.RLIMIT_FSIZE: _MOST_FILE_BYTES, resource.RLIMIT_CPU: seconds}
        )
        resource.setrlimit(
            resource.RLIMIT_STACK, (min(1 << 30, resource.getrlimit(resource.RLIMIT_STACK)[1] % 2**64),) * 2
        )
        try:
            isolate(config)
        except UnavailableError as error:
            os.write(errors, str(error.__cause__).encode())
            raise
        os.chdir(command.folder)

    errors, environment = os.dup(2), {**os.environ, "TMPDIR": command.scratch, **command.variables}
    with Path(command.scratch, OUTPUT_FILE).open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output.fileno(), "stderr": output.fileno()}
        try:
            child = subprocess.Popen(command.words, **streams, env=environment, process_group=0, preexec_fn=confine)  # type: ignore[call-overload]
        except (OSError, subprocess.SubprocessError) as error:
            sys.exit(error.strerror if isinstance(error, OSError) else ".")
    with suppress(subprocess.TimeoutExpired):
        print(child.wait(command.seconds), end="")
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
