#include <cuda_runtime.h>

constexpr int kItemsPerThread = 8;

__global__ void __launch_bounds__(128, 1) transpose(const float* in, float* out, int rows, int cols) {
    int col = blockIdx.y * blockDim.y + threadIdx.y;
    // No load waits for a store, so all of a thread's loads are in flight together.
    float results[kItemsPerThread];
    #pragma unroll
    for (int item = 0; item < kItemsPerThread; ++item) {
        int row = (blockIdx.x * kItemsPerThread + item) * blockDim.x + threadIdx.x;
        if (row < rows && col < cols) {
            results[item] = in[row * cols + col];
        }
    }
    #pragma unroll
    for (int item = 0; item < kItemsPerThread; ++item) {
        int row = (blockIdx.x * kItemsPerThread + item) * blockDim.x + threadIdx.x;
        if (row < rows && col < cols) {
            out[col * rows + row] = results[item];
        }
    }
}

void launch_transpose(const float* in, float* out, int rows, int cols, cudaStream_t stream) {
    dim3 block(2, 64);
    dim3 grid((rows + block.x * kItemsPerThread - 1) / (block.x * kItemsPerThread), (cols + block.y - 1) / block.y);
    transpose<<<grid, block, 0, stream>>>(in, out, rows, cols);
}
