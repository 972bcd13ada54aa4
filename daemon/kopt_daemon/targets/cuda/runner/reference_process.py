"""Loads and calls a `reference` function: in this process if that is confined, and else in one that is."""

import functools
import inspect
import pickle
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import torch

from kopt_daemon.core.errors import ReferenceFunctionError, Remedy
from kopt_daemon.devices.child import load_data, python_command, serve
from kopt_daemon.devices.sandbox.confinement import confine, machine_memory, require_keys_hidden
from kopt_daemon.targets.cuda.runner.messages import ReferenceFunction

_Packed: TypeAlias = tuple[str, tuple[int, ...], bytes]
"""A tensor's type, shape and contents."""


def title(reference: ReferenceFunction) -> str:
    return f"The reference {reference.path}:{reference.function}"


@functools.lru_cache(maxsize=1)
def _load(reference: ReferenceFunction) -> Callable[..., Any]:
    require_keys_hidden(Path(reference.path))
    torch.set_num_threads(1)
    names: dict[str, Any] = {"__name__": "kopt_reference", "__file__": reference.path}
    try:
        exec(compile(reference.text, reference.path, "exec"), names)
        function: Callable[..., Any] = names[reference.function]
        inspect.signature(function)
    except Exception as error:
        raise ReferenceFunctionError(
            f"{title(reference)} cannot be loaded: {error!r}. Fix it or the annotation."
        ) from error
    return function


def parameters(reference: ReferenceFunction) -> tuple[str, ...]:
    return tuple(inspect.signature(_load(reference)).parameters)


def call(reference: ReferenceFunction, inputs: dict[str, Any], offered: str) -> list[Any]:
    """Each of its results: a tensor, or None for anything else. `offered` lists what it could have taken."""
    function = _load(reference)
    try:
        result = function(**inputs)
    except Exception as error:
        raise ReferenceFunctionError(
            f"{title(reference)} failed: {error!r}. It may take {offered} by name; "
            "a buffer is flat unless an `arg` annotation gives its axes."
        ) from error
    return [
        each if torch.is_tensor(each) else None for each in (result if isinstance(result, tuple | list) else [result])
    ]


def _pack(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    flat = value.detach().reshape(-1).contiguous().view(torch.uint8)
    return str(value.dtype).removeprefix("torch."), tuple(value.shape), flat.numpy().tobytes()


def _unpack(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    type, shape, data = value
    return torch.frombuffer(bytearray(data), dtype=getattr(torch, type)).reshape(shape) if data else torch.empty(0)


def _call_packed(reference: ReferenceFunction, inputs: dict[str, Any], offered: str) -> list[_Packed | None]:
    return list(map(_pack, call(reference, {name: _unpack(each) for name, each in inputs.items()}, offered)))


class ConfinedReferences:
    """The same two functions, for a runner that holds a GPU and so is not confined itself."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def parameters(self, reference: ReferenceFunction) -> tuple[str, ...]:
        return tuple(self._ask(parameters, reference))

    def call(self, reference: ReferenceFunction, inputs: dict[str, Any], offered: str) -> list[Any]:
        packed = {name: _pack(each) for name, each in inputs.items()}
        return list(map(_unpack, self._ask(_call_packed, reference, packed, offered)))

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = None

    def _ask(self, function: Callable[..., Any], reference: ReferenceFunction, *arguments: object) -> Any:
        if self._process is None:
            self._process = subprocess.Popen(python_command(__name__), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        try:
            request = pickle.dumps((function, (reference, *arguments)))
            requests.write(len(request).to_bytes(4, "little"))
            requests.write(request)
            requests.flush()
            result, error = load_data(replies.read(int.from_bytes(replies.read(4), "little")))
        except (OSError, EOFError, OverflowError, pickle.UnpicklingError):
            self.close()
            raise ReferenceFunctionError(f"{title(reference)} ended its process.").advise(
                Remedy.SHAPES, "Fix it, or use smaller --shapes."
            ) from None
        if error:
            raise error
        return result


@functools.cache
def _enter() -> None:
    # At a timed shape it works on gigabytes of doubles.
    confine(memory=machine_memory() // 2)


def _invoke(function: Callable[..., Any], *arguments: object) -> Any:
    _enter()
    return function(*arguments)


if __name__ == "__main__":
    serve(_invoke)
