#include <cuda_fp16.h>

// Weights of four bits, with a scale for each 128.
// kopt: arg weights[rows, groups, 64]; scales[rows, groups]; x[groups, 128]; y[rows]
__global__ void gemv(const unsigned char* weights, const half* scales, const half* x, half* y, int rows, int groups) {
    const size_t row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    float sum = 0.0f;
    for (int col = 0; col < groups * 128; ++col) {
        const int weight = (weights[row * groups * 64 + col / 2] >> col % 2 * 4 & 15) - 8;
        sum += __half2float(scales[row * groups + col / 128]) * weight * __half2float(x[col]);
    }
    y[row] = __float2half(sum);
}

void launch(const unsigned char* weights, const half* scales, const half* x, half* y, int rows, int groups) {
    gemv<<<(rows + 127) / 128, 128>>>(weights, scales, x, y, rows, groups);
}
