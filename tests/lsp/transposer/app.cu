// Transposes a matrix, doubles the start of the result, and checks all of it on the host.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

__global__ void transpose(const float* in, float* out, int rows, int cols) {
    int col = blockIdx.x * blockDim.x + threadIdx.x;
    int row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row < rows && col < cols) {
        out[col * rows + row] = in[row * cols + col];
    }
}

__global__ void twice(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 2.0f * x[i];
}

void launch_transpose(const float* in, float* out, int rows, int cols) {
    dim3 block(32, 32);
    dim3 grid((cols + block.x - 1) / block.x, (rows + block.y - 1) / block.y);
    transpose<<<grid, block>>>(in, out, rows, cols);
}

void launch_twice(const float* x, float* y, int n) {
    twice<<<(n + 255) / 256, 256>>>(x, y, n);
}

void require(cudaError_t error) {
    if (error == cudaSuccess) return;
    std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
    std::exit(2);
}

int main(int argc, char** argv) {
    if (argc != 3) return 2;
    int rows = std::atoi(argv[1]), cols = std::atoi(argv[2]), size = rows * cols, part = size / 4;
    std::vector<float> matrix(size), transposed(size), doubled(part);
    for (int i = 0; i < size; ++i) matrix[i] = i;

    float *in, *out, *scaled;
    require(cudaMalloc(&in, size * sizeof(float)));
    require(cudaMalloc(&out, size * sizeof(float)));
    require(cudaMalloc(&scaled, part * sizeof(float)));
    require(cudaMemcpy(in, matrix.data(), size * sizeof(float), cudaMemcpyHostToDevice));
    for (int step = 0; step < 20; ++step) {
        launch_transpose(in, out, rows, cols);
        launch_twice(out, scaled, part);
    }
    require(cudaGetLastError());
    require(cudaMemcpy(transposed.data(), out, size * sizeof(float), cudaMemcpyDeviceToHost));
    require(cudaMemcpy(doubled.data(), scaled, part * sizeof(float), cudaMemcpyDeviceToHost));

    int wrong = 0;
    for (int i = 0; i < size; ++i) wrong += transposed[i] != float(i % rows * cols + i / rows);
    for (int i = 0; i < part; ++i) wrong += doubled[i] != 2.0f * transposed[i];
    std::puts(wrong ? "FAIL" : "PASS");
    return wrong != 0;
}
