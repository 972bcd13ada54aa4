__global__ void spmv(const int* offsets, const int* columns, const float* values, const float* x, float* y, int rows) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    float sum = 0.0f;
    for (int j = offsets[row]; j < offsets[row + 1]; ++j) sum += values[j] * x[columns[j]];
    y[row] = sum;
}

void launch(const int* offsets, const int* columns, const float* values, const float* x, float* y, int rows) {
    spmv<<<(rows + 255) / 256, 256>>>(offsets, columns, values, x, y, rows);
}
