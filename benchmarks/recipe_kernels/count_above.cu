__global__ void count_above(const float* x, float limit, int* count, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    if (x[i] > limit) atomicAdd(count, 1);
}

void launch(const float* x, float limit, int* count, int n) {
    cudaMemset(count, 0, sizeof(int));
    count_above<<<(n + 255) / 256, 256>>>(x, limit, count, n);
}
