"""A compile worker: `python -m kopt_daemon.targets.cuda.compile_worker`."""

import ctypes
import gc
import importlib
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 32 << 20


def _keep_freed_memory() -> None:
    """glibc would return NVRTC's memory after each compile, and faulting it in again takes a tenth of a small one."""
    with suppress(AttributeError):  # Another C library.
        for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, _KEPT_BYTES)


def main() -> None:
    gc.disable()
    _keep_freed_memory()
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
