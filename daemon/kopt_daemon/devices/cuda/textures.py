"""Texture and surface objects like a program's own, over kopt's buffers."""

import ctypes
from typing import Any

from cuda.bindings import driver

from kopt_daemon.core.launch import Texture
from kopt_daemon.devices.cuda.calls import checked


class CudaTexture:
    def __init__(self, layout: Texture, address: int, size: int) -> None:
        self._layout, self._address, self._array = layout, address, None
        resource = self._over_array() if layout.kind == "array" else self._over_buffer(size)
        if layout.sampling is None:
            self.handle = int(checked(driver.cuSurfObjectCreate(resource)))
            return
        sampling, start = driver.CUDA_TEXTURE_DESC(), bytes.fromhex(layout.sampling)
        ctypes.memmove(sampling.getPtr(), start, len(start))
        self.handle = int(checked(driver.cuTexObjectCreate(resource, sampling, None)))

    def _over_buffer(self, size: int) -> Any:
        layout, resource = self._layout, driver.CUDA_RESOURCE_DESC()
        if layout.kind == "linear":
            resource.resType, memory = driver.CUresourcetype.CU_RESOURCE_TYPE_LINEAR, resource.res.linear
            memory.sizeInBytes = size
        else:
            resource.resType, memory = driver.CUresourcetype.CU_RESOURCE_TYPE_PITCH2D, resource.res.pitch2D
            memory.width, memory.height, memory.pitchInBytes = *layout.extent[:2], layout.pitch
        memory.devPtr, memory.numChannels = self._address, layout.channels
        memory.format = driver.CUarray_format(layout.format)
        return resource

    def _over_array(self) -> Any:
        layout, shape, resource = self._layout, driver.CUDA_ARRAY3D_DESCRIPTOR(), driver.CUDA_RESOURCE_DESC()
        shape.Width, shape.Height, shape.Depth = layout.extent
        shape.Format, shape.NumChannels = driver.CUarray_format(layout.format), layout.channels
        shape.Flags = layout.flags
        self._array = checked(driver.cuArray3DCreate(shape))
        resource.resType, resource.res.array.hArray = driver.CUresourcetype.CU_RESOURCE_TYPE_ARRAY, self._array
        return resource

    def _copy(self, buffer_side: str, array_side: str) -> None:
        copy, types = driver.CUDA_MEMCPY3D(), driver.CUmemorytype
        pitch, (rows, layers) = self._layout.pitch, (max(each, 1) for each in self._layout.extent[1:])
        copy.WidthInBytes, copy.Height, copy.Depth = pitch, rows, layers
        buffer = {"MemoryType": types.CU_MEMORYTYPE_DEVICE, "Device": self._address, "Pitch": pitch, "Height": rows}
        array = {"MemoryType": types.CU_MEMORYTYPE_ARRAY, "Array": self._array}
        for side, fields in ((buffer_side, buffer), (array_side, array)):
            for name, value in fields.items():
                setattr(copy, side + name, value)
        checked(driver.cuMemcpy3DAsync(copy, 0))

    def upload(self) -> None:
        if self._array is not None:
            self._copy("src", "dst")

    def download(self) -> None:
        if self._layout.sampling is None:
            self._copy("dst", "src")

    def close(self) -> None:
        checked(driver.cuCtxSynchronize())
        destroy = driver.cuSurfObjectDestroy if self._layout.sampling is None else driver.cuTexObjectDestroy
        checked(destroy(self.handle))
        if self._array is not None:
            checked(driver.cuArrayDestroy(self._array))
