"""The runner process: `python -m kopt_daemon.runner.main DEVICE [MODULE…]`."""

import functools
import importlib
import sys

from kopt_daemon.runner.child import serve
from kopt_daemon.runner.workbench import Workbench


def _open(device: str, *modules: str) -> Workbench:
    """`modules` are those that cannot be imported once the process is confined."""
    for module in modules:
        importlib.import_module(module)
    return Workbench(device)


def main() -> None:
    # The first request opens the device, so that a failure to open it travels back as that request's error.
    workbench = functools.cache(lambda: _open(*sys.argv[1:]))
    serve(lambda method, *arguments: method(workbench(), *arguments))


if __name__ == "__main__":
    main()
