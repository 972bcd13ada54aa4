#define BLOCK_X 32
#define BLOCK_Y 32

// kopt: tune BLOCK_X in 8, 16, 32, 64, 128, 256, 512, 1024; BLOCK_Y in 1, 2, 4, 8, 16, 32
__global__ void transpose(const float* in, float* out, int rows, int cols) {
    int col = blockIdx.x * blockDim.x + threadIdx.x;
    int row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row < rows && col < cols) out[col * rows + row] = in[row * cols + col];
}

void launch(const float* in, float* out, int rows, int cols) {
    dim3 grid((cols + BLOCK_X - 1) / BLOCK_X, (rows + BLOCK_Y - 1) / BLOCK_Y);
    transpose<<<grid, dim3(BLOCK_X, BLOCK_Y)>>>(in, out, rows, cols);
}
