#include <cuda_runtime.h>

constexpr int kItemsPerThread = 16;

__global__ void __launch_bounds__(256, 8) transpose(const float* in, float* out, int rows, int cols) {
    #pragma unroll
    for (int item = 0; item < kItemsPerThread; ++item) {
        int col = (blockIdx.x * kItemsPerThread + item) * blockDim.x + threadIdx.x;
        int row = blockIdx.y * blockDim.y + threadIdx.y;
        if (row < rows && col < cols) {
            out[col * rows + row] = in[row * cols + col];
        }
    }
}

void launch_transpose(const float* in, float* out, int rows, int cols, cudaStream_t stream) {
    dim3 block(16, 16);
    dim3 grid((cols + block.x * kItemsPerThread - 1) / (block.x * kItemsPerThread), (rows + block.y - 1) / block.y);
    transpose<<<grid, block, 0, stream>>>(in, out, rows, cols);
}
