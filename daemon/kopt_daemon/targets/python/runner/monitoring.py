"""What a worker observes of a call: its time, the kernels that it launches, and the rules that it breaks."""

import functools
import importlib
import inspect
import os
import re
import sys
import threading
import time
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.targets.python.runner.autotuning import Configurations
from kopt_daemon.targets.python.runner.padding import launch_padded

_FLUSH_BYTES = 256 << 20
_LEAD_CYCLES = 500_000
_HOLD_CYCLES = 20_000_000


class WallClock:
    """Times one call. A clock keeps its functions from before any entry was imported, which might replace them."""

    def __init__(self) -> None:
        self._now = time.perf_counter_ns

    def time(self, call: Callable[[], Any]) -> tuple[float, float]:
        """The call's microseconds, and those for which the device went on working after it."""
        started = self._now()
        call()
        return max(self._now() - started, 1) / 1000, 0.0

    def hold(self) -> None:
        """The CPU has no streams."""


class GpuClock(WallClock):
    """Events on the default stream, after clearing L2 by writing, as KernelBench and GPU MODE do."""

    def __init__(self) -> None:
        super().__init__()
        from cuda.bindings import driver

        from kopt_daemon.devices.cuda.calls import checked, event_timer

        self._checked, self._spin = checked, torch.cuda._sleep
        self._record, self._elapsed = driver.cuEventRecord, event_timer()
        self._await_event, self._await_all = driver.cuEventSynchronize, driver.cuCtxSynchronize
        self._forget_persisting = driver.cuCtxResetPersistingL2Cache
        self._start, self._end = (checked(driver.cuEventCreate(0)) for _ in range(2))
        self._flush = torch.empty(_FLUSH_BYTES // 8, dtype=torch.int64, device="cuda").fill_
        self.time(lambda: None)

    def time(self, call: Callable[[], Any]) -> tuple[float, float]:
        self._await_all()
        self._forget_persisting()
        # This process has just been woken, so its first launch needs a longer lead than a hot loop's does.
        self._spin(_LEAD_CYCLES)
        self._flush(42)
        self._record(self._start, 0)
        call()
        self._record(self._end, 0)
        self._await_event(self._end)
        ended = self._now()
        status = self._await_all()
        stray = (self._now() - ended) / 1000
        self._checked(status)
        return 1000 * self._elapsed(self._start, self._end), stray

    def hold(self) -> None:
        """Keeps the default stream busy for about 10 ms."""
        self._spin(_HOLD_CYCLES)


_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas")
_TILE_NAME = re.compile(r"block|tile|thread|stage|warp|^b_?[mnk]$", re.IGNORECASE)
_NEEDS_GPU = "Run it on a GPU; the CPU device runs PyTorch, C++ and Triton."


class LaunchCounter:
    """Hooks the libraries that `text` mentions, for good."""

    def __init__(self, text: str, on_cpu: bool) -> None:
        self.count, self.watching, self.countable, self.interpreted = 0, False, True, False
        self.error: Exception | None = None
        """The last that a build or a launch raised."""
        self.padding: float | None = None
        """If set, Triton's kernels run on copies of their tensors, with this value around them."""
        self._chosen: dict[str, dict[str, str]] = {}
        self.configurations = Configurations()
        self._on_cpu = on_cpu
        hooks = {"triton": self._hook_triton, "load_inline": self._hook_extensions, "tilelang": self._hook_tilelang}
        for word, hook in hooks.items():
            if word in text:
                try:
                    hook()
                except ImportError as error:
                    if re.search(rf"\b(?:import|from)\s+{word}\b", text):  # Else a comment may be all that names it.
                        self.error = error

    def begin(self, watching: bool) -> None:
        self.count, self.watching, self._chosen = 0, watching, {}
        self.configurations.count = 0

    def parameters(self) -> dict[str, str]:
        several = len(self._chosen) > 1
        return {
            f"{kernel}.{name}" if several else name: value
            for kernel, chosen in self._chosen.items()
            for name, value in chosen.items()
        }

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = error
            raise

    def _counted(self, launch: Callable[..., Any], note: Callable[..., None] | None = None) -> Callable[..., Any]:
        @functools.wraps(launch)
        def counted(*arguments: Any, **keywords: Any) -> Any:
            try:
                if self.padding is None:
                    result = launch(*arguments, **keywords)
                else:
                    result = launch_padded(launch, self.padding, arguments, keywords)
            except Exception as error:
                self.error = error
                raise
            self.count += 1
            if note and self.watching:
                note(*arguments, **keywords)
            return result

        return counted

    def _choose(self, kernel: str, values: dict[str, Any]) -> None:
        if chosen := {name: str(value) for name, value in values.items() if isinstance(value, (int, str))}:
            self._chosen[kernel] = chosen

    def _hook_triton(self) -> None:
        interpreting = os.environ.get("TRITON_INTERPRET") == "1"

        def note(kernel: Any, /, *arguments: Any, **keywords: Any) -> None:
            self.interpreted = interpreting
            given = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
            constants = [name for name, kind in kernel.fn.__annotations__.items() if "constexpr" in str(kind)]
            self._choose(kernel.fn.__name__, {name: given.get(name) for name in (*constants, *_LAUNCH_OPTIONS)})

        self.configurations.hook()
        if interpreting:
            kind = importlib.import_module("triton.runtime.interpreter").InterpretedFunction
            # An interpreter's times mean nothing, so the first configuration stands.
            importlib.import_module("triton.runtime.autotuner").Autotuner._bench = lambda *_, **__: [1.0] * 3
            # torch.compile would trace the interpreter itself.
            kind.run = torch.compiler.disable(self._counted(kind.run, note))
        else:
            kind = importlib.import_module("triton.runtime.jit").JITFunction
            kind.run = self._counted(kind.run, note)

    def _hook_extensions(self) -> None:
        extensions: Any = importlib.import_module("torch.utils.cpp_extension")
        build = extensions.load_inline

        @functools.wraps(build)
        def load_inline(*arguments: Any, **keywords: Any) -> Any:
            with self._noting_errors():
                given = inspect.signature(build).bind(*arguments, **keywords).arguments
                if self._on_cpu and given.get("cuda_sources"):
                    raise UnavailableError(
                        f"The extension `{given['name']}` holds CUDA, which needs a GPU. {_NEEDS_GPU}"
                    )
                module = build(**given)
            found = vars(module) if isinstance(module, types.ModuleType) else {}
            public = {name: value for name, value in found.items() if callable(value) and not name.startswith("__")}
            functions = {name: value for name, value in public.items() if isinstance(value, types.BuiltinFunctionType)}
            # Operators and classes are reached without passing here.
            self.countable &= bool(public) and functions == public and "TORCH_LIBRARY" not in str(given)
            for name, function in functions.items():
                setattr(module, name, self._counted(function))
            return module

        extensions.load_inline = load_inline

    def _hook_tilelang(self) -> None:
        tilelang: Any = importlib.import_module("tilelang")
        jit: Any = sys.modules["tilelang.jit"]
        compile_function = jit.compile

        def note(kernel: Any, /, *tensors: Any, **_: Any) -> None:
            name, given = getattr(kernel, "kopt_arguments", ("kernel", {}))
            sizes = {size for tensor in tensors for size in getattr(tensor, "shape", ())}
            # A kernel is specialised for its shape too, which the table already shows.
            given = {k: v for k, v in given.items() if _TILE_NAME.search(k) or not (isinstance(v, int) and v in sizes)}
            self._choose(name, given | (getattr(kernel, "config", None) or {}))

        def compile_or_lower(func: Any = None, *arguments: Any, **keywords: Any) -> Any:
            with self._noting_errors():
                target = str(keywords.get("target") or "auto")
                if self._on_cpu and (target == "auto" or "cuda" in target):
                    with tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90"}) as cuda:
                        lines = tilelang.lower(func, target=cuda).kernel_source.count("\n")
                    raise UnavailableError(
                        f"The TileLang kernel lowers to {lines} lines of CUDA for sm_90, and was not run. {_NEEDS_GPU}"
                    )
                return compile_function(func, *arguments, **keywords)

        jit.compile = tilelang.compile = compile_or_lower
        jit.JITKernel.__call__ = self._counted(jit.JITKernel.__call__, note)
        with suppress(AttributeError):
            specialise = jit.JITImpl.compile

            def compile_with_arguments(factory: Any, /, *arguments: Any, **keywords: Any) -> Any:
                kernel = specialise(factory, *arguments, **keywords)
                with suppress(TypeError, AttributeError):
                    bound = factory.signature.bind(*arguments, **keywords)
                    bound.apply_defaults()
                    kernel.kopt_arguments = getattr(factory.func, "__name__", "kernel"), dict(bound.arguments)
                return kernel

            jit.JITImpl.compile = compile_with_arguments


def _matmul_is_reduced() -> bool:
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32 or torch.get_float32_matmul_precision() != "highest")
    except RuntimeError:  # PyTorch refuses to answer once its newer settings have been used.
        return getattr(torch.backends.cuda.matmul, "fp32_precision", "tf32") == "tf32"


def _modes() -> tuple[int, int]:
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()


class Rules:
    """What an entry must leave as it found it. These catch plain tricks, and the daemon's own clock backs them up.

    Made before the entry is imported. `files` are the entry's.
    """

    def __init__(self, files: Collection[str], on_gpu: bool) -> None:
        self._files, self._on_gpu = files, on_gpu
        self._reduced, self._modes = _matmul_is_reduced(), _modes()
        ours = [module for name, module in sys.modules.items() if name.startswith(f"{__package__}.")]
        classes = [each for module in ours for each in vars(module).values() if isinstance(each, type)]
        owners = [time, torch.cuda.Event, *ours, *(each for each in classes if each.__module__.startswith("kopt"))]
        named = [(owner, name) for owner in owners for name, value in vars(owner).items() if callable(value)]
        named += [(torch.cuda, "Event"), (torch.cuda, "synchronize"), (torch._C, "_cuda_synchronize")]
        named += [(torch, "allclose"), (torch, "equal")]
        self._watched = [(owner, name, vars(owner).get(name)) for owner, name in named]

    def stray_thread(self) -> str | None:
        """To be asked as soon as a call returns."""
        for thread, innermost in sys._current_frames().items():
            frame: Any = innermost if thread != threading.get_ident() else None
            while frame and frame.f_code.co_filename not in self._files:
                frame = frame.f_back
            if frame:
                return f"a thread is still in `{frame.f_code.co_name}` when the call returns. Finish all work first"
        return None

    def violation(self, single_precision: bool) -> str | None:
        for owner, name, value in self._watched:
            if vars(owner).get(name) is not value:
                return f"it replaces `{owner.__name__}.{name}`. Timers and checks must stay as they are"
        if single_precision and _matmul_is_reduced() and not self._reduced:
            return "it turns on TF32, while the reference multiplies in FP32. Leave that off, or give both --tf32"
        if torch.is_autocast_enabled("cuda" if self._on_gpu else "cpu"):
            return "it leaves autocast on, while the reference runs in its own precision"
        if _modes() != self._modes:
            return "it leaves a torch function or dispatch mode active, which could put work off until after the call"
        if self._on_gpu and torch.cuda.current_stream().cuda_stream:
            return "it leaves a side stream current. Work must end on the stream that the call began on"
        return None
