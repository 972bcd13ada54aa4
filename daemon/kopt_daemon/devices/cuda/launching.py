"""Loads cubins and launches their kernels, with launch attributes and tensor maps."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from cuda.bindings import driver

from kopt_daemon.core.build import Binary
from kopt_daemon.core.hardware import PORTABLE_CLUSTER_BLOCKS
from kopt_daemon.core.launch import TENSOR_MAP_BYTES, LaunchConfig, TensorMap
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.cuda.calls import checked

_TENSOR_MAP_ALIGNMENT = 64


class CudaModule:
    def __init__(self, binary: Binary) -> None:
        self._symbols = binary.symbols
        self._module = checked(driver.cuModuleLoadData(binary.image))
        self._library = CudaModule(binary.library) if binary.library else None
        self._functions: dict[str, Any] = {}
        self._shared_limits: dict[str, int] = {}

    def address_of(self, name: str) -> int:
        return int(checked(driver.cuModuleGetGlobal(self._module, self._symbols[name].encode())))

    def launch(self, name: str, geometry: LaunchConfig, arguments: Sequence[bytes]) -> None:
        if self._library and name not in self._symbols:
            self._library.launch(name, geometry, arguments)
            return
        if name not in self._functions:
            self._functions[name] = checked(driver.cuModuleGetFunction(self._module, self._symbols[name].encode()))
        function, shared = self._functions[name], geometry.shared_bytes
        if shared > self._shared_limits.get(name, 0):
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, shared))
            self._shared_limits[name] = shared
        values = ctypes.create_string_buffer(b"".join(arguments))
        starts = itertools.accumulate(map(len, arguments), initial=ctypes.addressof(values))
        pointers = (ctypes.c_void_p * (len(arguments) + 1))(*starts)
        address = ctypes.addressof(pointers)
        if not geometry.attributes:
            checked(driver.cuLaunchKernel(function, *geometry.grid, *geometry.block, shared, 0, address, 0))
            return
        if math.prod(geometry.attributes.cluster or ()) > PORTABLE_CLUSTER_BLOCKS:
            any_size = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            checked(driver.cuFuncSetAttribute(function, any_size, 1))
        checked(driver.cuLaunchKernelEx(_configuration(geometry), function, address, 0))

    def close(self) -> None:
        checked(driver.cuModuleUnload(self._module))
        if self._library:
            self._library.close()


def _configuration(geometry: LaunchConfig) -> Any:
    attributes = []
    if geometry.attributes.cluster:
        attributes.append(each := driver.CUlaunchAttribute())
        each.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        each.value.clusterDim.x, each.value.clusterDim.y, each.value.clusterDim.z = geometry.attributes.cluster
    if geometry.attributes.cooperative:
        attributes.append(each := driver.CUlaunchAttribute())
        each.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        each.value.cooperative = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
    config.sharedMemBytes, config.attrs, config.numAttrs = geometry.shared_bytes, attributes, len(attributes)
    return config


def encode_tensor_map(tensor: TensorMap, address: int) -> bytes:
    storage = ctypes.create_string_buffer(TENSOR_MAP_BYTES + _TENSOR_MAP_ALIGNMENT)
    start = ctypes.addressof(storage) + -ctypes.addressof(storage) % _TENSOR_MAP_ALIGNMENT
    wide = ((ctypes.c_uint64 * 5)(*each) for each in (tensor.sizes, tensor.strides))
    narrow = ((ctypes.c_uint32 * 5)(*each) for each in (tensor.box, tensor.element_strides))
    shape = tensor.data_type, len(tensor.sizes), ctypes.c_void_p(address), *wide, *narrow
    if status := _encoder()(ctypes.c_void_p(start), *shape, *tensor.options):
        raise KernelFaultError(f"the driver refuses its tensor map of {tensor.sizes} ({driver.CUresult(status).name})")
    return ctypes.string_at(start, TENSOR_MAP_BYTES)


@cache
def _encoder() -> Any:
    """The bindings' own takes only their enums, which differ between versions."""
    return ctypes.CDLL("libcuda.so.1")["cuTensorMapEncodeTiled"]
