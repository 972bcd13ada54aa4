"""The daemon's process. `spawn` starts it with its socket's path, two descriptors and its options."""

import gc
import os
import sys


def main() -> None:
    path, lock, listener, idle_seconds, to_compile = sys.argv[1:]
    # Forking before any heavy import lets the client go on at once, and leaves it no child to reap.
    if os.fork():
        return
    os.set_inheritable(int(lock), False)
    os.set_inheritable(int(listener), False)

    # The modules live for ever: the collector need not walk them as they load, nor in the middle of a trial.
    gc.disable()
    from kopt_daemon.service.server import serve

    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    serve(path, int(listener), float(idle_seconds), to_compile == "True")


if __name__ == "__main__":
    main()
