"""The runner process: `python -m kopt_daemon.runner.main DEVICE`."""

import functools
import sys

from kopt_daemon.runner.child import serve
from kopt_daemon.runner.workbench import Workbench


def main() -> None:
    # The first request opens the device, so that a failure to open it travels back as that request's error.
    workbench = functools.cache(lambda: Workbench(sys.argv[1]))
    serve(lambda method, *arguments: method(workbench(), *arguments))


if __name__ == "__main__":
    main()
