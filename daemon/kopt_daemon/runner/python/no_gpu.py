"""Lets code that names `cuda` run on the CPU device, as every GPU MODE task does."""

import re
import sys
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import torch

_NO_DRIVER = re.compile(r"not compiled with CUDA|No CUDA GPUs|no NVIDIA driver|0 active drivers|dummy base class")
_NOT_INTERPRETED = re.compile(r"libdevice|inline_asm|tl\.extra")
_STAND_IN = SimpleNamespace(name="CPU", multi_processor_count=8, major=9, minor=0, warp_size=32)
"""Persistent kernels size their grid by the card, and must be right for any."""


def wants_gpu(error: BaseException, text: str) -> bool:
    """Whether an error on the CPU device may say nothing about the code that raised it."""
    in_interpreter = type(error).__name__ == "InterpreterError"
    lacking = "NotImplementedError" in str(error) or _NOT_INTERPRETED.search(text)
    return bool(_NO_DRIVER.search(str(error)) or (in_interpreter and lacking))


def _on_cpu(value: Any) -> Any:
    is_cuda = isinstance(value, (str, torch.device)) and str(value).partition(":")[0] == "cuda"
    return torch.device("cpu") if is_cuda else value


class _Redirect(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, believers: Collection[str]) -> None:
        super().__init__()
        self._believers = believers

    def __torch_function__(
        self, function: Callable[..., Any], _types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is torch.Tensor.cuda:
            return arguments[0]
        if function == torch.Tensor.is_cuda.__get__ and sys._getframe(1).f_code.co_filename in self._believers:
            return True
        return function(*map(_on_cpu, arguments), **{name: _on_cpu(each) for name, each in (keywords or {}).items()})


def redirect_cuda(believers: Collection[str]) -> None:
    """For good. In the files `believers`, whose kernels Triton's interpreter will run, `is_cuda` is true."""
    generator = torch.Generator

    class Generator(generator):  # type: ignore[misc, valid-type]
        def __new__(cls, device: Any = "cpu") -> Any:
            return generator(_on_cpu(device))

    torch.Generator = Generator
    torch.cuda.synchronize = torch.cuda.set_device = lambda *_, **__: None
    torch.cuda.device = torch.cuda.device_of = lambda *_: torch.device("cpu")
    torch.cuda.get_device_properties = lambda *_, **__: _STAND_IN
    _Redirect(believers).__enter__()
