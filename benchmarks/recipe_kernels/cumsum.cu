__global__ void cumsum(const float* x, float* y, int rows, int cols) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    float running = 0.0f;
    for (int i = 0; i < cols; ++i) {
        running += x[(size_t)row * cols + i];
        y[(size_t)row * cols + i] = running;
    }
}

void launch(const float* x, float* y, int rows, int cols) { cumsum<<<(rows + 127) / 128, 128>>>(x, y, rows, cols); }
