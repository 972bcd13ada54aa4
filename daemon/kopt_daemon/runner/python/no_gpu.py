"""Lets code that names `cuda` run on the CPU device, as every GPU MODE task does."""

import sys
from collections.abc import Callable, Collection
from typing import Any

import torch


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
    _Redirect(believers).__enter__()
