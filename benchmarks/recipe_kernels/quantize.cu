#include <cuda_fp16.h>

__device__ float warp_max(float x) {
    for (int offset = 16; offset > 0; offset >>= 1) x = fmaxf(x, __shfl_xor_sync(~0u, x, offset));
    return x;
}

__device__ float block_max(float x) {
    __shared__ float of_warps[32];
    x = warp_max(x);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
    __syncthreads();
    return warp_max(threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : -INFINITY);
}

// Each row in eight bits, scaled by its largest magnitude.
__global__ void quantize(const half* in, signed char* out, float* scales, int dim) {
    __shared__ float step;
    in += (size_t)blockIdx.x * dim;
    out += (size_t)blockIdx.x * dim;
    float largest = 1e-6f;
    for (int i = threadIdx.x; i < dim; i += blockDim.x) largest = fmaxf(largest, fabsf(__half2float(in[i])));
    const float whole = block_max(largest);
    if (threadIdx.x == 0) scales[blockIdx.x] = step = whole / 127.0f;
    __syncthreads();
    const float factor = 1.0f / step;
    for (int i = threadIdx.x; i < dim; i += blockDim.x) out[i] = __float2int_rn(__half2float(in[i]) * factor);
}

void launch(const half* in, signed char* out, float* scales, int rows, int dim) {
    quantize<<<rows, 1024>>>(in, out, scales, dim);
}
