// Kernels that each show one symptom that the examples lack, or look as if they did. Recorded in symptoms-*.csv.gz.
#include <cuda_fp16.h>
#include <mma.h>

__global__ void __launch_bounds__(1024, 2) spills(const float* x, float* y, int steps) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float held[64];
#pragma unroll
    for (int k = 0; k < 64; ++k) held[k] = x[i + k * 1024];
    for (int step = 0; step < steps; ++step) {
#pragma unroll
        for (int k = 0; k < 64; ++k) held[k] = held[k] * held[(k + 17) % 64] + 0.5f;
    }
    float total = 0.0f;
#pragma unroll
    for (int k = 0; k < 64; ++k) total += held[k];
    y[i] = total;
}

__global__ void promotes(const float* x, float* y, int steps) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float value = x[i];
    for (int step = 0; step < steps; ++step) value = value * 0.999 + 0.1;
    y[i] = value;
}

__global__ void diverges(const float* x, float* y, int steps) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float value = x[i];
    if (threadIdx.x % 8 == 0) {
        for (int step = 0; step < steps; ++step) value = value * value + 0.1f;
    }
    y[i] = value;
}

__global__ void waits(const float* x, float* y, int steps) {
    __shared__ float shared;
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (threadIdx.x < 32) {
        float value = x[i];
        for (int step = 0; step < steps; ++step) value = value * value + 0.1f;
        shared = value;
    }
    __syncthreads();
    y[i] = shared;
}

__global__ void tiny(const float* x, float* y, int steps) { y[threadIdx.x] = x[threadIdx.x] + steps; }

__device__ __forceinline__ float gather(const float* x, int i) {
    return __ldg(x + i * 8);
}

__global__ void strides(const float* x, float* y, int steps) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = gather(x, i) + steps;
}

__global__ void counts(const float* x, float* y, int steps) {
    __shared__ float total;
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (threadIdx.x == 0) total = 0.0f;
    __syncthreads();
    atomicAdd(&total, x[i] + steps);
    __syncthreads();
    y[i] = total;
}

__global__ void hoards(const float* x, float* y, int steps) {
    __shared__ float staged[12000];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    staged[threadIdx.x] = x[i];
    __syncwarp();
    y[i] = staged[threadIdx.x ^ 1] + steps;
}

__global__ void multiplies(const float* x, float* y, int steps) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float a = x[i], b = a + 1, c = a + 2, d = a + 3;
#pragma unroll 64
    for (int step = 0; step < steps; ++step) a = a * a + 0.1f, b = b * b + 0.1f, c = c * c + 0.1f, d = d * d + 0.1f;
    y[i] = a + b + c + d;
}

__global__ void tensors(const float* x, float* y, int steps) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, 16, 16, 16, half, row_major> a;
    fragment<matrix_b, 16, 16, 16, half, col_major> b;
    fragment<accumulator, 16, 16, 16, float> c;
    fill_fragment(c, 0.0f);
    load_matrix_sync(a, (const half*)x, 16);
    load_matrix_sync(b, (const half*)x, 16);
    for (int step = 0; step < steps; ++step) mma_sync(c, a, b, c);
    store_matrix_sync(y + (blockIdx.x * blockDim.x + threadIdx.x) / 32 * 256, c, 16, mem_row_major);
}

int main() {
    float *x, *y;
    cudaMalloc(&x, 1 << 28);
    cudaMalloc(&y, 1 << 28);
    cudaMemset(x, 0, 1 << 28);
    spills<<<1024, 1024>>>(x, y, 8);
    promotes<<<8192, 256>>>(x, y, 128);
    diverges<<<8192, 256>>>(x, y, 1024);
    waits<<<8192, 512>>>(x, y, 1024);
    tiny<<<1, 128>>>(x, y, 1);
    strides<<<32768, 256>>>(x, y, 1);
    counts<<<2048, 256>>>(x, y, 1);
    hoards<<<262144, 64>>>(x, y, 1);
    multiplies<<<8192, 256>>>(x, y, 1024);
    tensors<<<4096, 256>>>(x, y, 512);
    return cudaDeviceSynchronize();
}
