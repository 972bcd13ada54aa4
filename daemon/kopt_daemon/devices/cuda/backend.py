"""One GPU, driven on its default stream, and its memory: between unmapped guards, poisoned ones, or none."""

import struct
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pynvml
from cuda.bindings import driver

from kopt_daemon.core.build import Binary
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError, Remedy, UnavailableError
from kopt_daemon.core.launch import LaunchConfig, TensorMap, Texture
from kopt_daemon.devices.backend import KernelFaultError, Region
from kopt_daemon.devices.cuda.calls import checked
from kopt_daemon.devices.cuda.launching import CudaModule, encode_tensor_map
from kopt_daemon.devices.cuda.textures import CudaTexture
from kopt_daemon.devices.support_kernels import gpu_support
from kopt_daemon.toolchain.toolkit import check_driver

_GUARD = 256 << 20
_PAD, _PAGE, _POISON = 256 << 10, 4096, 0xFF


class GuardedRegion:
    def __init__(self, device: int, size: int) -> None:
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page: int = checked(driver.cuMemGetAllocationGranularity(properties, minimum))
        self.size = -(-size // page) * page
        handle = checked(driver.cuMemCreate(self.size, properties, 0))
        self.address = int(checked(driver.cuMemAddressReserve(self.size + 2 * _GUARD, 0, 0, 0))) + _GUARD
        checked(driver.cuMemMap(self.address, self.size, 0, handle, 0))
        checked(driver.cuMemRelease(handle))
        access = driver.CUmemAccessDesc()
        access.location.type = properties.location.type
        access.location.id = device
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        checked(driver.cuMemSetAccess(self.address, self.size, [access], 1))

    def close(self) -> None:
        checked(driver.cuCtxSynchronize())
        checked(driver.cuMemUnmap(self.address, self.size))
        checked(driver.cuMemAddressFree(self.address - _GUARD, self.size + 2 * _GUARD))


class PaddedRegion:
    """For a card with no virtual memory management. A stray read gives NaN, and a stray write leaves a mark."""

    def __init__(self, size: int) -> None:
        self.size = -(-size // _PAGE) * _PAGE
        self._whole = ExactRegion(self.size + 2 * _PAD)
        self.address = self._whole.address + _PAD
        self.is_open = True
        checked(driver.cuMemsetD8Async(self._whole.address, _POISON, self._whole.size, 0))

    def is_intact(self) -> bool:
        pad = bytearray(_PAD)
        for start in (self._whole.address, self.address + self.size):
            checked(driver.cuMemcpyDtoH(pad, start, _PAD))
            if pad.count(_POISON) != _PAD:
                return False
        return True

    def close(self) -> None:
        self.is_open = False
        self._whole.close()


class ExactRegion:
    """An ordinary allocation, whose bounds compute-sanitizer knows to the byte."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.address = int(checked(driver.cuMemAlloc(size)))

    def close(self) -> None:
        checked(driver.cuMemFree(self.address))


# NaN alone would slip through fmaxf and comparisons, so huge values of both signs take turns with it.
_SHARED_POISONS = (0xFFFFFFFF, 0x7B7B7B7B, 0xFBFBFBFB)
# NVML's clock event reasons that lower the clocks under load.
_THROTTLES = {0x4: "its power cap", 0x8: "a hardware slowdown", 0x60: "heat", 0x80: "its power supply"}


def _open_device(index: int) -> Any:
    advice = "Use a machine with an NVIDIA GPU, or pass --device cpu to verify without timing."
    try:
        checked(driver.cuInit(0))
    except (RuntimeError, KernelFaultError) as error:
        raise UnavailableError("No NVIDIA GPU or driver was found.").advise(Remedy.DEVICE, advice) from error
    check_driver(checked(driver.cuDriverGetVersion()))
    if index >= (count := checked(driver.cuDeviceGetCount())):
        cause = f"There is no GPU {index}: this machine has {count}, numbered from 0."
        raise InputError(cause).advise(Remedy.DEVICE, "Change --device.")
    return checked(driver.cuDeviceGet(index))


def _describe(index: int, device: Any) -> DeviceFacts:
    def attribute(name: str) -> int:
        code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute(code, device)))

    version = checked(driver.cuDriverGetVersion())
    return DeviceFacts(
        id=str(index),
        name=checked(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode(),
        uuid=f"GPU-{uuid.UUID(bytes=bytes(checked(driver.cuDeviceGetUuid(device)).bytes))}",
        arch=f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        memory_bytes=checked(driver.cuDeviceTotalMem(device)),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        max_shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        threads_per_multiprocessor=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        blocks_per_multiprocessor=attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        shared_bytes_per_multiprocessor=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        integrated=bool(attribute("INTEGRATED")),
        virtual_memory=bool(attribute("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED")),
        driver=f"CUDA {version // 1000}.{version % 1000 // 10}",
    )


class CudaBackend:
    def __init__(self, index: int, *, guarded: bool = True) -> None:
        self._index, self._guarded = index, guarded
        self._padded: list[PaddedRegion] = []
        self._watched: list[PaddedRegion] = []
        device = _open_device(index)
        try:
            checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))
        except (KernelFaultError, MemoryError) as error:
            raise UnavailableError(f"GPU {index} cannot be used: {error}. Free it, or choose another.") from error
        self.facts = _describe(index, device)
        self.support = CudaModule(gpu_support(self.facts.arch))
        self._poisoning = LaunchConfig(
            grid=(self.facts.multiprocessors * 2, 1, 1), block=(1024, 1, 1), shared_bytes=self.facts.max_shared_bytes
        )

    def load(self, binary: Binary) -> CudaModule:
        return CudaModule(binary)

    def allocate(self, size: int) -> Region:
        if not self._guarded:
            return ExactRegion(size)
        if self.facts.virtual_memory:
            return GuardedRegion(self._index, size)
        self._padded = [*(each for each in self._padded if each.is_open), PaddedRegion(size)]
        return self._padded[-1]

    def free_bytes(self) -> int:
        return int(checked(driver.cuMemGetInfo()))

    def memset(self, address: int, value: int, size: int) -> None:
        if size:
            checked(driver.cuMemsetD8Async(address, value & 0xFF, size, 0))

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            checked(driver.cuMemcpyDtoDAsync(destination, source, size, 0))

    def write(self, address: int, data: bytes) -> None:
        checked(driver.cuMemcpyHtoD(address, data, len(data)))

    def read(self, address: int, size: int) -> bytes:
        data = bytearray(size)
        checked(driver.cuMemcpyDtoH(data, address, size))
        return bytes(data)

    def encode_tensor_map(self, tensor: TensorMap, address: int) -> bytes:
        return encode_tensor_map(tensor, address)

    def texture(self, layout: Texture, address: int, size: int) -> CudaTexture:
        return CudaTexture(layout, address, size)

    def watch(self, buffers: Sequence[tuple[str, int, int]], schedule: int) -> None:
        """Guards watch the buffers, and the hardware orders the threads. `schedule` picks shared memory's poison."""
        self._watched = [
            region
            for region in self._padded
            if region.is_open and any(0 <= address - region.address <= region.size for _, address, _ in buffers)
        ]
        poison = _SHARED_POISONS[schedule % len(_SHARED_POISONS)]
        arguments = [struct.pack("<I", value) for value in (self._poisoning.shared_bytes // 4, poison)]
        self.support.launch("kopt_poison_shared", self._poisoning, arguments)

    def synchronize(self) -> None:
        watched, self._watched = self._watched, []
        checked(driver.cuCtxSynchronize())
        if not all(region.is_intact() for region in watched if region.is_open):
            raise KernelFaultError("it writes outside its buffers", fatal=True)


class Monitor:
    """Asks NVML what else is happening on the card. Says nothing where NVML cannot answer, as in some containers."""

    def __init__(self, uuid: str) -> None:
        self.driver_version = ""
        self._card = None
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self.driver_version = pynvml.nvmlSystemGetDriverVersion()
            self._card = pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def is_shared(self) -> bool:
        with suppress(pynvml.NVMLError):
            # Containers hide process ids, so count instead: one of them is this runner.
            return self._card is not None and len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._card)) > 1
        return False

    def disturbances(self) -> tuple[str, ...]:
        if self._card is None:
            return ()
        notes = ["another process is on this GPU and may disturb the timing"] * self.is_shared()
        with suppress(pynvml.NVMLError):
            reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._card)
            notes += [f"the GPU was throttled by {cause}" for bits, cause in _THROTTLES.items() if reasons & bits]
        return tuple(notes)
