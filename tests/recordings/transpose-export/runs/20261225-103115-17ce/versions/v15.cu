#include <cuda_runtime.h>

constexpr int kItemsPerThread = 4;

__global__ void transpose(const float* in, float* out, int rows, int cols) {
    // No load waits for a store, so all of a thread's loads are in flight together.
    float results[kItemsPerThread];
    #pragma unroll
    for (int item = 0; item < kItemsPerThread; ++item) {
        int col = (blockIdx.x * kItemsPerThread + item) * blockDim.x + threadIdx.x;
        int row = blockIdx.y * blockDim.y + threadIdx.y;
        if (row < rows && col < cols) {
            results[item] = in[row * cols + col];
        }
    }
    #pragma unroll
    for (int item = 0; item < kItemsPerThread; ++item) {
        int col = (blockIdx.x * kItemsPerThread + item) * blockDim.x + threadIdx.x;
        int row = blockIdx.y * blockDim.y + threadIdx.y;
        if (row < rows && col < cols) {
            out[col * rows + row] = results[item];
        }
    }
}

void launch_transpose(const float* in, float* out, int rows, int cols, cudaStream_t stream) {
    dim3 block(32, 16);
    dim3 grid((cols + block.x * kItemsPerThread - 1) / (block.x * kItemsPerThread), (rows + block.y - 1) / block.y);
    transpose<<<grid, block, 0, stream>>>(in, out, rows, cols);
}
