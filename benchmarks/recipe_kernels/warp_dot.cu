// A matrix times a vector, with a warp for each row, and a bias.
__global__ void matvec(const float* a, const float* x, const float* bias, float* y, int rows, int cols) {
    const int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x & 31;
    if (row >= rows) return;
    float dot = 0.0f;
    for (int i = lane; i < cols; i += 32) dot += a[(size_t)row * cols + i] * x[i];
    for (int offset = 16; offset > 0; offset /= 2) dot += __shfl_down_sync(~0u, dot, offset);
    if (lane == 0) y[row] = dot + bias[row];
}

void launch(const float* a, const float* x, const float* bias, float* y, int rows, int cols) {
    matvec<<<(rows + 7) / 8, 256>>>(a, x, bias, y, rows, cols);
}
