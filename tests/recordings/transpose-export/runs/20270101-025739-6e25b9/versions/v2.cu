#include <cuda_runtime.h>

__global__ void transpose(const float* in, float* out, int rows, int cols) {
    int col = blockIdx.x * blockDim.y + threadIdx.y;
    int row = blockIdx.y * blockDim.x + threadIdx.x;
    if (row < rows && col < cols) {
        out[col * rows + row] = in[row * cols + col];
    }
}

void launch_transpose(const float* in, float* out, int rows, int cols, cudaStream_t stream) {
    dim3 block(32, 32);
    dim3 grid((cols + block.x - 1) / block.x, (rows + block.y - 1) / block.y);
    transpose<<<grid, block, 0, stream>>>(in, out, rows, cols);
}
