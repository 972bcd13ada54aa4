// The cheapest kernel to verify, for benchmarks of the daemon that need many real trials.
// kopt: assume n <= 600
__global__ void offset(const int* x, int* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] + 1;
}

void run_offset(const int* x, int* y, int n) {
    offset<<<(n + 255) / 256, 256>>>(x, y, n);
}
