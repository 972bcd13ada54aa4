"""The few things that a device must do. Verification is written once, on top of them."""

from collections.abc import Sequence
from typing import Protocol

from kopt_daemon.core.build import Binary
from kopt_daemon.core.launch import LaunchConfig, TensorMap, Texture


class KernelFaultError(Exception):
    """A kernel crashed, raced, hung or could not be launched. The message says which, and where if known."""

    def __init__(self, message: str, *, fatal: bool = False, is_global_race: bool = False) -> None:
        super().__init__(message)
        self.is_global_race = is_global_race
        self.fatal = fatal
        """Whether the process is now useless and must be replaced."""


class LoadedModule(Protocol):
    def address_of(self, name: str) -> int:
        """Where the variable behind one of `Program.names` lives."""

    def launch(self, name: str, geometry: LaunchConfig, arguments: Sequence[bytes]) -> None:
        """Starts the kernel behind one of `Program.names`. Its faults may surface as late as `synchronize`."""

    def close(self) -> None: ...


class Region(Protocol):
    """At least the bytes asked for, page-aligned, between two unmapped guards."""

    address: int
    size: int

    def close(self) -> None: ...


class TextureObject(Protocol):
    """A texture or surface over a buffer. One over a CUDA array works on a copy."""

    handle: int

    def upload(self) -> None: ...

    def download(self) -> None: ...

    def close(self) -> None: ...


class Backend(Protocol):
    def load(self, binary: Binary) -> LoadedModule: ...

    def allocate(self, size: int) -> Region:
        """Raises `MemoryError` if the device has no room."""

    def free_bytes(self) -> int: ...

    def memset(self, address: int, value: int, size: int) -> None: ...

    def copy(self, destination: int, source: int, size: int) -> None: ...

    def write(self, address: int, data: bytes) -> None: ...

    def read(self, address: int, size: int) -> bytes: ...

    def encode_tensor_map(self, tensor: TensorMap, address: int) -> bytes: ...

    def texture(self, layout: Texture, address: int, size: int) -> TextureObject: ...

    def watch(self, buffers: Sequence[tuple[str, int, int]], schedule: int) -> None:
        """Names the buffers (name, address, size) that the next launches may touch.

        A device that sees every access faults on any other one. `schedule` picks the order of its threads:
        0 ascending, 1 descending, anything else a shuffle with that seed.
        """

    def synchronize(self) -> None: ...
