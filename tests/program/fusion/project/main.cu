#include <chrono>
#include <cstdio>
#include <cstdlib>

// Doubles each item.
__global__ void twice(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 2.0f * x[i];
}

__global__ void plus_one(const float* x, float* y, int n) {
    int at = threadIdx.x + blockDim.x * blockIdx.x;
    if (at >= n) return;
    y[at] = x[at] + 1.0f;
}

// Sums each item and the next.
__global__ void pairs(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] + x[(i + 1) % n];
}

int main(int argc, char** argv) {
    int n = argc > 1 ? atoi(argv[1]) : 1 << 22;
    size_t bytes = n * sizeof(float);
    float *host = (float*)malloc(bytes), *in, *middle, *out;
    for (int i = 0; i < n; ++i) host[i] = i % 97;
    cudaMalloc(&in, bytes);
    cudaMalloc(&middle, bytes);
    cudaMalloc(&out, bytes);
    cudaMemcpy(in, host, bytes, cudaMemcpyHostToDevice);
    int blocks = (n + 255) / 256;
    for (int turn = 0; turn < 50; ++turn) {
        twice<<<blocks, 256>>>(in, middle, n);
        plus_one<<<blocks, 256>>>(middle, out, n);
    }
    cudaMemcpy(host, out, bytes, cudaMemcpyDeviceToHost);
    double sum = 0;
    for (int i = 0; i < n; ++i) sum += host[i];
    printf("%.0f\n", sum);
    cudaFree(middle);
}
