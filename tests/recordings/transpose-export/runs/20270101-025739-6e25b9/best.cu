#include <cuda_runtime.h>

constexpr int kTileSize = 32;
constexpr int kTileRows = 4;

__global__ void transpose(const float* in, float* out, int rows, int cols) {
    // Results cross a padded tile, so that a warp both reads and writes consecutive addresses.
    __shared__ float tile[kTileSize][kTileSize + 1];
    #pragma unroll
    for (int step = 0; step < kTileSize; step += kTileRows) {
        const int line = threadIdx.y + step;
        int col = blockIdx.x * kTileSize + threadIdx.x;
        int row = blockIdx.y * kTileSize + line;
        if (row < rows && col < cols) {
            tile[line][threadIdx.x] = in[row * cols + col];
        }
    }
    __syncthreads();
    #pragma unroll
    for (int step = 0; step < kTileSize; step += kTileRows) {
        const int line = threadIdx.y + step;
        int col = blockIdx.x * kTileSize + line;
        int row = blockIdx.y * kTileSize + threadIdx.x;
        if (row < rows && col < cols) {
            out[col * rows + row] = tile[threadIdx.x][line];
        }
    }
}

void launch_transpose(const float* in, float* out, int rows, int cols, cudaStream_t stream) {
    dim3 block(kTileSize, kTileRows);
    dim3 grid((cols + kTileSize - 1) / kTileSize, (rows + kTileSize - 1) / kTileSize);
    transpose<<<grid, block, 0, stream>>>(in, out, rows, cols);
}
