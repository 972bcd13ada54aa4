"""Device memory that the workers of a trial share, for the inputs and outputs of a call."""

import ctypes
import mmap
import os
from collections.abc import Iterable, Sequence

import torch

from kopt_daemon.core.errors import Remedy, UnavailableError
from kopt_daemon.targets.python.runner.messages import Extent

_GUARD_BYTES = 4096
_POISON = 0xFF
_PAGE_BYTES = 2 << 20


def lay_out(sizes: Sequence[int]) -> tuple[tuple[Extent, ...], int]:
    """Each extent lies between guards. Also gives the end of the last guard."""
    extents, start = [], _GUARD_BYTES
    for size in sizes:
        extents.append((start, size))
        start += -(-size // _GUARD_BYTES) * _GUARD_BYTES + _GUARD_BYTES
    return tuple(extents), start


class SharedBuffer:
    """The reference worker makes one. Others map the same memory from its `descriptor`, which they then own."""

    def __init__(self, device: torch.device, size: int, descriptor: int | None = None) -> None:
        self._device, self.size = device, -(-size // _PAGE_BYTES) * _PAGE_BYTES
        self._mapping = (_HostMapping if device.type == "cpu" else _GpuMapping)(self.size, descriptor)
        self.descriptor: int = self._mapping.descriptor

    def storages(self, extents: Iterable[Extent]) -> list[torch.Tensor]:
        return [self._bytes(*extent) for extent in extents]

    def poison(self) -> None:
        self._bytes(0, self.size).view(torch.int64).fill_(-1)

    def guards_are_intact(self, extents: Iterable[Extent]) -> bool:
        guards = ((at, _GUARD_BYTES) for start, size in extents for at in (start - _GUARD_BYTES, start + size))
        return bool((torch.cat(self.storages(guards)) == _POISON).all())

    def _bytes(self, start: int, size: int) -> torch.Tensor:
        """With a storage of its own, as if it had been allocated by itself."""
        address = self._mapping.address + start
        return as_bytes(torch._C._construct_storage_from_data_pointer(address, self._device, size))

    def close(self) -> None:
        self._mapping.close()
        os.close(self.descriptor)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class _HostMapping:
    def __init__(self, size: int, descriptor: int | None) -> None:
        if descriptor is None:
            descriptor = os.memfd_create("kopt-shared-buffer")
            os.ftruncate(descriptor, size)
        self.descriptor, self._memory = descriptor, mmap.mmap(descriptor, size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    def close(self) -> None:
        self._memory.close()


class _GpuMapping:
    """The virtual memory API shares by descriptor, so it needs no file, socket or namespace in common."""

    def __init__(self, size: int, descriptor: int | None) -> None:
        from cuda.bindings import driver

        from kopt_daemon.devices.cuda.calls import checked

        for need in ("VIRTUAL_MEMORY_MANAGEMENT", "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"):
            attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{need}_SUPPORTED")
            if not checked(driver.cuDeviceGetAttribute(attribute, 0)):
                raise UnavailableError(
                    f"This GPU cannot share memory between processes ({need} is not supported), which judging "
                    "Python code takes. On a vGPU, enable unified memory."
                ).advise(Remedy.DEVICE, "Or use another GPU, or --device cpu.")
        by_descriptor = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        on_device = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        if descriptor is None:
            properties = driver.CUmemAllocationProp()
            properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            properties.location.type, properties.location.id = on_device, 0
            properties.requestedHandleTypes = by_descriptor
            handle = checked(driver.cuMemCreate(size, properties, 0))
            descriptor = int(checked(driver.cuMemExportToShareableHandle(handle, by_descriptor, 0)))
        else:
            handle = checked(driver.cuMemImportFromShareableHandle(descriptor, by_descriptor))
        self.descriptor, self._size = descriptor, size
        self.address = int(checked(driver.cuMemAddressReserve(size, 0, 0, 0)))
        checked(driver.cuMemMap(self.address, size, 0, handle, 0))
        checked(driver.cuMemRelease(handle))
        access = driver.CUmemAccessDesc()
        access.location.type, access.location.id = on_device, 0
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        checked(driver.cuMemSetAccess(self.address, size, [access], 1))

    def close(self) -> None:
        from cuda.bindings import driver

        torch.cuda.synchronize()
        driver.cuMemUnmap(self.address, self._size)
        driver.cuMemAddressFree(self.address, self._size)
