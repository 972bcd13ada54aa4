#define TILE 16

// The textbook product with tiles in shared memory.
__global__ void matmul(const float* a, const float* b, float* c, int rows, int cols, int inner) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    int tx = threadIdx.x, ty = threadIdx.y;
    int row = blockIdx.y * TILE + ty, col = blockIdx.x * TILE + tx;
    float total = 0.0f;
    for (int t = 0; t < (inner + TILE - 1) / TILE; ++t) {
        left[ty][tx] = row < rows && t * TILE + tx < inner ? a[row * inner + t * TILE + tx] : 0.0f;
        right[ty][tx] = col < cols && t * TILE + ty < inner ? b[(t * TILE + ty) * cols + col] : 0.0f;
        __syncthreads();
        for (int i = 0; i < TILE; ++i) total += left[ty][i] * right[i][tx];
        __syncthreads();
    }
    if (row < rows && col < cols) c[row * cols + col] = total;
}

void launch(const float* a, const float* b, float* c, int rows, int cols, int inner) {
    dim3 block(TILE, TILE), grid((cols + TILE - 1) / TILE, (rows + TILE - 1) / TILE);
    matmul<<<grid, block>>>(a, b, c, rows, cols, inner);
}
