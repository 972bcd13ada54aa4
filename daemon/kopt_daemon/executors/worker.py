"""A compile worker: `python -m kopt_daemon.executors.worker`."""

import gc
import importlib
from contextlib import suppress


def main() -> None:
    gc.disable()
    from kopt_daemon.executors.jobs import warm_up
    from kopt_daemon.model.errors import KoptError
    from kopt_daemon.runner.child import serve

    # A worker may be started ahead of its first job, which then also reports whatever is missing.
    with suppress(KoptError):
        warm_up()
    importlib.import_module("kopt_daemon.analysis.predict")
    gc.freeze()
    gc.enable()
    serve(lambda function, *arguments: function(*arguments))


if __name__ == "__main__":
    main()
