"""A compile worker: `python -m kopt_daemon.targets.cuda.compile_worker`."""

import gc
import importlib
from contextlib import suppress


def main() -> None:
    gc.disable()
    from kopt_daemon.core.errors import KoptError
    from kopt_daemon.devices.child import serve
    from kopt_daemon.targets.cuda.jobs import warm_up

    # A worker may be started ahead of its first job, which then also reports whatever is missing.
    with suppress(KoptError):
        warm_up()
    importlib.import_module("kopt_daemon.diagnosis.diagnose")
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    serve(lambda function, *arguments: function(*arguments))


if __name__ == "__main__":
    main()
