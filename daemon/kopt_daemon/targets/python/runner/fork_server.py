"""Imports torch once, and forks on request. As a program, it takes the descriptor of its socket."""

import ctypes
import gc
import importlib
import importlib.util
import os
import pickle
import pkgutil
import socket
import sys
import tempfile
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from kopt_daemon.core.errors import KoptError, Remedy, UnavailableError
from kopt_daemon.devices.child import die_with_parent
from kopt_daemon.devices.sandbox.isolation import SandboxConfig, isolate
from kopt_daemon.targets.python.extension.hook import install, start_builder
from kopt_daemon.targets.python.runner.processes import CANDIDATE_WORKER, LOG_NAME, REFERENCE_WORKER, Channel

_SPARE = "--spare"
_WORTH_PRELOADING = ("torch.utils.cpp_extension", "torch._dynamo", "torch._inductor.config", "triton.language")
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TILELANG_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")


def _preload(device: str) -> None:
    # Asking the driver whether there is a GPU would initialise CUDA, which no fork survives.
    os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    triton = importlib.util.find_spec("triton")
    has_cpu_backend = triton and triton.origin and (Path(triton.origin).parent / "backends" / "cpu").is_dir()
    if device == "cpu" and triton and not has_cpu_backend:
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        torch = importlib.import_module("torch")
    except Exception as error:
        raise UnavailableError(f"PyTorch cannot be imported ({error!r:.300}). Install it again.") from error
    if device != "cpu" and not torch.version.cuda:
        raise UnavailableError(f"PyTorch {torch.__version__} has no CUDA. Install a CUDA build.").advise(
            Remedy.DEVICE, "Or pass --device cpu."
        )
    for name in (REFERENCE_WORKER, CANDIDATE_WORKER):
        pkgutil.resolve_name(name)
    if _SPARE not in sys.argv:
        for name in _WORTH_PRELOADING:
            with suppress(Exception):
                importlib.import_module(name)
        if device != "cpu":
            with suppress(Exception):
                importlib.import_module("triton.runtime.cache").triton_key()  # Hashes the whole compiler, once.
            if _cuda_is_initialised():
                print("An import initialised CUDA, so the fork server starts again with torch alone.", file=sys.stderr)
                os.execv(sys.executable, [*sys.orig_argv, _SPARE])
    gc.freeze()


def _cuda_is_initialised() -> bool:
    return bool(ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) == 0)


def redirect_to_scratch(sandbox: SandboxConfig) -> None:
    log = os.open(Path(sandbox.scratch, LOG_NAME), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ |= {name: str(Path(sandbox.cache, name.lower())) for name in _CACHES}
    os.environ |= {"HOME": sandbox.scratch, "TMPDIR": sandbox.scratch, "TORCH_CUDA_ARCH_LIST": sandbox.arch}
    # A build that is killed leaves a lock file, on which the next would wait for ever.
    os.environ["TORCH_EXTENSIONS_DIR"] = str(Path(sandbox.scratch, "torch_extensions"))
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    tempfile.tempdir = None
    sys.dont_write_bytecode = True


def confine(sandbox: SandboxConfig) -> None:
    builder = start_builder(Path(sandbox.extensions), confined=sandbox.confined) if sandbox.extensions else None
    isolate(sandbox)
    die_with_parent()
    if builder:
        install(builder, Path(sandbox.scratch))


def _serve(channel: Channel, worker_class: str, sandbox: SandboxConfig, device: str) -> None:
    instance: Any = None
    while True:
        request, descriptors = channel.receive()
        result, error = None, None
        try:
            if instance is None:
                confine(sandbox)
                instance = pkgutil.resolve_name(worker_class)(device)
            method, arguments = pickle.loads(request)
            result = getattr(instance, method)(*arguments, *descriptors)
        except KoptError as expected:
            error = expected
        except Exception:
            error = KoptError(f"kopt failed inside. Please report it, with this:\n{traceback.format_exc(-4)[-1500:]}")
        channel.send((result, error), instance.descriptors() if instance else [])


def _run_child(descriptor: int, worker_class: str, sandbox: SandboxConfig, device: str) -> NoReturn:
    try:
        die_with_parent()
        os.set_inheritable(descriptor, False)
        redirect_to_scratch(sandbox)
        _serve(Channel(socket.socket(fileno=descriptor)), worker_class, sandbox, device)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main() -> None:
    die_with_parent()
    descriptor, device = int(sys.argv[1]), sys.argv[2]
    trouble = None
    try:
        _preload(device)
    except KoptError as error:
        trouble = error
    # The only other threads are those of native libraries, at rest.
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    channel = Channel(socket.socket(fileno=descriptor))
    with suppress(EOFError, ConnectionError):
        while True:
            request, descriptors = channel.receive()
            (verb, *arguments), result = pickle.loads(request), None
            if verb == "fork" and not trouble:
                if not (result := os.fork()):
                    channel.close()
                    os.setpgid(0, 0)
                    _run_child(descriptors[0], arguments[0], arguments[1], device)
                with suppress(OSError):
                    os.setpgid(result, result)
                os.close(descriptors[0])
            elif verb == "reap":
                with suppress(ChildProcessError):
                    result = os.waitstatus_to_exitcode(os.waitpid(arguments[0], 0)[1])
            channel.send((result, trouble))


if __name__ == "__main__":
    main()
