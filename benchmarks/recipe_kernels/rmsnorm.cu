// A block for each row, with a tree in shared memory. It also keeps each row's factor.
__global__ void rmsnorm(float* out, float* factors, const float* in, const float* weight, int dim) {
    __shared__ float partial[256];
    const int tid = threadIdx.x;
    in += (size_t)blockIdx.x * dim;
    out += (size_t)blockIdx.x * dim;
    float squares = 0.0f;
    for (int i = tid; i < dim; i += 256) squares += in[i] * in[i];
    partial[tid] = squares;
    __syncthreads();
    for (int step = 128; step > 0; step >>= 1) {
        if (tid < step) partial[tid] += partial[tid + step];
        __syncthreads();
    }
    const float factor = rsqrtf(partial[0] / dim + 1e-5f);
    if (tid == 0) factors[blockIdx.x] = factor;
    for (int i = tid; i < dim; i += 256) out[i] = in[i] * factor * weight[i];
}

void launch(float* out, float* factors, const float* in, const float* weight, int rows, int dim) {
    rmsnorm<<<rows, 256>>>(out, factors, in, weight, dim);
}
