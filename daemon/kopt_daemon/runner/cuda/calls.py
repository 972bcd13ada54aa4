"""Turns the driver's status codes into exceptions."""

import ctypes
from typing import Any

from cuda.bindings import driver

from kopt_daemon.runner.backend import KernelFaultError

_FAULTS = {
    "CUDA_ERROR_ILLEGAL_ADDRESS": "it reads or writes outside its buffers",
    "CUDA_ERROR_MISALIGNED_ADDRESS": "it accesses memory at a misaligned address",
    "CUDA_ERROR_ASSERT": "an assertion in it fails",
    "CUDA_ERROR_ILLEGAL_INSTRUCTION": "it executes an illegal instruction",
    "CUDA_ERROR_LAUNCH_FAILED": "it traps, or accesses shared or local memory out of bounds",
}
_REFUSALS = {
    "CUDA_ERROR_INVALID_VALUE": "the GPU refuses the launch's geometry or shared memory",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "its blocks need more registers or threads than the GPU allows",
}


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if any."""
    status = result[0]
    if status == driver.CUresult.CUDA_SUCCESS:
        return result[1] if len(result) > 1 else None
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU has too little free memory")
    if status.name in _REFUSALS:
        raise KernelFaultError(f"{_REFUSALS[status.name]} ({status.name})", fatal=False)
    raise KernelFaultError(f"{_FAULTS.get(status.name, 'the GPU reports an error')} ({status.name})", fatal=True)


def elapsed_milliseconds(start: Any, end: Any) -> float:
    """The bindings know only the version of this call that came with CUDA 12.8."""
    if checked(driver.cuDriverGetVersion()) >= 12080:
        return float(checked(driver.cuEventElapsedTime(start, end)))
    elapsed, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (start, end))
    checked((driver.CUresult(ctypes.CDLL("libcuda.so.1").cuEventElapsedTime(ctypes.byref(elapsed), *events)),))
    return elapsed.value
