// Stands in for PyTorch's headers in a slice: the few names from them that device code commonly uses.
#pragma once

#define C10_HOST_DEVICE __host__ __device__
#define C10_DEVICE __device__
#define C10_ALWAYS_INLINE __forceinline__
#define C10_RESTRICT __restrict__
#define C10_WARP_SIZE 32
#define C10_LAUNCH_BOUNDS_1(threads) __launch_bounds__(threads)
#define C10_LAUNCH_BOUNDS_2(threads, blocks) __launch_bounds__(threads, blocks)
#define CUDA_KERNEL_ASSERT(condition) assert(condition)
#define CUDA_KERNEL_LOOP(index, count)                                                                          \
    for (long long index##_wide = (long long)blockIdx.x * blockDim.x + threadIdx.x, index##_count = (count);    \
         index##_wide < index##_count; index##_wide += (long long)blockDim.x * gridDim.x)                       \
        if (const int index = index##_wide; true)

namespace c10 {
using Half = __half;
using BFloat16 = __nv_bfloat16;
}  // namespace c10

namespace at {
using Half = __half;
using BFloat16 = __nv_bfloat16;
}  // namespace at

template <class T, class Value>
__device__ T gpuAtomicAdd(T* address, Value value) {
    return atomicAdd(address, static_cast<T>(value));
}
