"""Turns the driver's status codes into exceptions."""

import ctypes
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.devices.backend import KernelFaultError

_FAULTS = {
    "CUDA_ERROR_ILLEGAL_ADDRESS": "it reads or writes outside its buffers",
    "CUDA_ERROR_MISALIGNED_ADDRESS": "it accesses memory at a misaligned address",
    "CUDA_ERROR_ASSERT": "an assertion in it fails",
    "CUDA_ERROR_ILLEGAL_INSTRUCTION": "it executes an illegal instruction",
    "CUDA_ERROR_LAUNCH_FAILED": "it traps, or accesses shared or local memory out of bounds",
    "CUDA_ERROR_HARDWARE_STACK_ERROR": "it overflows or corrupts its call stack",
    "CUDA_ERROR_INVALID_ADDRESS_SPACE": "it uses an instruction on a kind of memory that does not support it",
    "CUDA_ERROR_LAUNCH_TIMEOUT": "it runs past the time limit of a GPU that drives a display",
}
_REFUSALS = {
    "CUDA_ERROR_INVALID_VALUE": "the GPU refuses the launch's geometry or shared memory",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "its blocks need more registers or threads than the GPU allows",
    "CUDA_ERROR_INVALID_CLUSTER_SIZE": "its grid or its GPU does not fit its cluster size",
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "its cooperative launch has more blocks than the GPU holds at once",
}
# No kernel is to blame for these.
_BROKEN = {
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "The NVIDIA driver was updated, and its old kernel module is loaded. Reboot",
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": "This GPU cannot use cuda-compat. Take that off the library path",
    "CUDA_ERROR_STUB_LIBRARY": "A toolkit's stub of libcuda hides the driver. Take `stubs` off LD_LIBRARY_PATH",
    "CUDA_ERROR_SYSTEM_NOT_READY": "The GPUs are not ready. Start nvidia-fabricmanager",
    "CUDA_ERROR_ECC_UNCORRECTABLE": "The GPU's memory has failed. Use another device",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "The driver cannot load what the compiler built. Update the driver",
}


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if any."""
    status = result[0]
    if status == driver.CUresult.CUDA_SUCCESS:
        return result[1] if len(result) > 1 else None
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU has too little free memory")
    if status.name in _BROKEN:
        raise UnavailableError(f"{_BROKEN[status.name]} ({status.name}).")
    if status.name in _REFUSALS:
        raise KernelFaultError(f"{_REFUSALS[status.name]} ({status.name})", fatal=False)
    raise KernelFaultError(f"{_FAULTS.get(status.name, 'the GPU reports an error')} ({status.name})", fatal=True)


def event_timer() -> Callable[[Any, Any], float]:
    """Gives the milliseconds between two events. It holds on to what it calls, so no later patch changes a time."""
    # The bindings know only cuEventElapsedTime_v2, which came with driver 570.
    call, check, status = ctypes.CDLL("libcuda.so.1")["cuEventElapsedTime"], checked, driver.CUresult
    call.argtypes = [ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p]
    elapsed, handle = ctypes.c_float(), int

    def milliseconds(start: Any, end: Any) -> float:
        check((status(call(elapsed, handle(start), handle(end))),))
        return elapsed.value

    return milliseconds
