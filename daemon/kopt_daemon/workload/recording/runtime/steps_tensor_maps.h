// The one function of the driver that the recorder of steps.cpp has.
#pragma once
#include <cuda.h>

#include "runtime.h"
#include "steps_sandbox.h"

constexpr uint64_t TENSOR_MAP_MARK = 0x70616D5474706F6B;

// What stands in a CUtensorMap. It holds all of its arguments, since host code may copy it or keep it.
struct TensorMap {
    uint64_t mark, address, sizes[5], strides[4];
    uint16_t box[5];
    uint8_t element_strides[5], type, rank, options[4];
};

extern "C" {

// It refuses what cuda.h says that the driver refuses. The runner has the driver itself encode the rest.
CUresult cuTensorMapEncodeTiled(CUtensorMap* target, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    static const unsigned element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
    if (kopt::card().major < 9) return CUDA_ERROR_NOT_SUPPORTED;
    if (type >= std::size(element_bytes)) fail("its tensor map has a packed type, which kopt does not check");
    unsigned alignment = interleave == CU_TENSOR_MAP_INTERLEAVE_32B ? 32 : 16;
    if (rank < (interleave ? 3 : 1) || rank > 5 || (uint64_t)address % alignment || (uint64_t)target % 64) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    unsigned row_bytes = box[0] * element_bytes[type], span = swizzle ? 16 << std::min<int>(swizzle, 3) : row_bytes;
    if (!interleave && (row_bytes % 16 || row_bytes > span)) return CUDA_ERROR_INVALID_VALUE;
    *target = {};
    TensorMap& map = *(TensorMap*)target;
    for (unsigned axis = 0; axis < rank; ++axis) {
        bool is_valid = sizes[axis] - 1 < 1ull << 32 && box[axis] - 1 < 256 && element_strides[axis] - 1 < 8;
        if (!is_valid || (axis && (strides[axis - 1] % alignment || strides[axis - 1] >> 40))) return CUDA_ERROR_INVALID_VALUE;
        map.sizes[axis] = sizes[axis], map.box[axis] = box[axis], map.element_strides[axis] = element_strides[axis];
        if (axis) map.strides[axis - 1] = strides[axis - 1];
    }
    map.mark = TENSOR_MAP_MARK, map.address = (uint64_t)address, map.type = type, map.rank = rank;
    map.options[0] = interleave, map.options[1] = swizzle, map.options[2] = promotion, map.options[3] = fill;
    return CUDA_SUCCESS;
}

void* kopt_driver_function(const char* name) {
    if (strcmp(name, "cuTensorMapEncodeTiled")) fail(std::string("it looks up ") + name + ", and not cuTensorMapEncodeTiled");
    return (void*)cuTensorMapEncodeTiled;
}

}  // extern "C"
