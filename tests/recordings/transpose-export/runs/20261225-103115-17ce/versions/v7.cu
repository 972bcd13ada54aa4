#include <cuda_runtime.h>

constexpr int kItemsPerThread = 4;

__global__ void __launch_bounds__(256, 1) transpose(const float* in, float* out, int rows, int cols) {
    int col = blockIdx.x * blockDim.x + threadIdx.x;
    #pragma unroll
    for (int item = 0; item < kItemsPerThread; ++item) {
        int row = (blockIdx.y * kItemsPerThread + item) * blockDim.y + threadIdx.y;
        if (row < rows && col < cols) {
            out[col * rows + row] = in[row * cols + col];
        }
    }
}

void launch_transpose(const float* in, float* out, int rows, int cols, cudaStream_t stream) {
    dim3 block(8, 32);
    dim3 grid((cols + block.x - 1) / block.x, (rows + block.y * kItemsPerThread - 1) / (block.y * kItemsPerThread));
    transpose<<<grid, block, 0, stream>>>(in, out, rows, cols);
}
