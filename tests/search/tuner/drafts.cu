// First drafts, written in other styles than the examples are.
#include <cuda_fp16.h>

// Transposes, and halves.
__global__ void flip(const float* in, float* out, int h, int w) {
    const int x = threadIdx.x + blockDim.x * blockIdx.x, y = threadIdx.y + blockDim.y * blockIdx.y;
    if (x >= w || y >= h) return;  // µ: outside
    float value = in[y * w + x];
    out[x * h + y] = 0.5f * value;
}

void run_flip(const float* in, float* out, int height, int width) {
    dim3 threads(16, 16);
    flip<<<dim3((width + 15) / 16, (height + 15) / 16), threads>>>(in, out, height, width);
}

__global__ void row_norm(const float* in, float* norms, int rows, int length) {
    int r = blockIdx.x * blockDim.x + threadIdx.x;
    if (r < rows) {
        float squares = 0;
        for (int j = 0; j < length; j++) {
            float v = in[r * length + j];
            squares += v * v;
        }
        norms[r] = sqrtf(squares);
    }
}

void run_row_norm(const float* in, float* norms, int rows, int length) {
    row_norm<<<(rows + 63) / 64, 64>>>(in, norms, rows, length);
}

constexpr int PASSES = 4;

__global__ void running_sum(const float* in, float* out, int rows, int length) {
    int r = blockIdx.x * blockDim.x + threadIdx.x;
    if (r >= rows) return;
    float sum = 0.0f;
    for (int j = 0; j < length; ++j) {
        sum += in[r * length + j];
        out[r * length + j] = sum * PASSES;
    }
}

void run_running_sum(const float* in, float* out, int rows, int length) {
    running_sum<<<(rows + 63) / 64, 64>>>(in, out, rows, length);
}

#define THREADS 128

__global__ void dot(const float* a, const float* b, float* result, int n) {
    __shared__ float cache[THREADS];
    int i = blockIdx.x * THREADS + threadIdx.x;
    cache[threadIdx.x] = i < n ? a[i] * b[i] : 0.0f;
    for (int half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) cache[threadIdx.x] += cache[threadIdx.x + half];
    }
    if (threadIdx.x == 0) atomicAdd(result, cache[0]);
}

void run_dot(const float* a, const float* b, float* result, int n) {
    cudaMemset(result, 0, sizeof(float));
    dot<<<(n + THREADS - 1) / THREADS, THREADS>>>(a, b, result, n);
}

__global__ void count(const unsigned* keys, int* counts, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    atomicAdd(&counts[keys[i] % 16], 1);
}

void run_count(const unsigned* keys, int* counts, int n) {
    cudaMemset(counts, 0, 16 * sizeof(int));
    count<<<(n + 127) / 128, 128>>>(keys, counts, n);
}

__global__ void product(const float* a, const float* b, float* c, int m, int n, int k) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned j = blockIdx.y * blockDim.y + threadIdx.y;
    if (i < m && j < n) {
        float sum = 0.0f;
        for (int p = 0; p < k; ++p) {
            sum += a[i * k + p] * b[p * n + j];
        }
        c[i * n + j] = sum;
    }
}

void run_product(const float* a, const float* b, float* c, int m, int n, int k) {
    product<<<dim3((m + 7) / 8, (n + 7) / 8), dim3(8, 8)>>>(a, b, c, m, n, k);
}

constexpr int SIDE = 32;

__global__ void mirror(const float* in, float* out, int h, int w) {
    __shared__ float patch[SIDE][SIDE];
    int x = blockIdx.x * SIDE + threadIdx.x, y = blockIdx.y * SIDE + threadIdx.y;
    if (x < w && y < h) patch[threadIdx.y][threadIdx.x] = in[y * w + x];
    __syncthreads();
    x = blockIdx.y * SIDE + threadIdx.x, y = blockIdx.x * SIDE + threadIdx.y;
    if (x < h && y < w) out[y * h + x] = patch[threadIdx.x][threadIdx.y];
}

void run_mirror(const float* in, float* out, int h, int w) {
    mirror<<<dim3((w + SIDE - 1) / SIDE, (h + SIDE - 1) / SIDE), dim3(SIDE, SIDE)>>>(in, out, h, w);
}

// `Pack` and `tile` are names that a rewrite must not take.
struct Pack { int unrelated; };

__global__ void add_bias(const __half* __restrict__ x, const float* bias, __half* y, int rows, int tile) {
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= (size_t)rows * tile) return;
    float value = __half2float(x[i]) + bias[i % tile];  // The bias stays narrow.
    if (value > 0) y[i] = __float2half(value);
    else y[i] = __float2half(0.0f);
}

void run_add_bias(const __half* x, const float* bias, __half* y, int rows, int tile) {
    add_bias<<<((size_t)rows * tile + 31) / 32, 32>>>(x, bias, y, rows, tile);
}

template <typename T>
__global__ void momentum(T* weight, T* speed, const unsigned char* frozen, int n) {
    int begin = blockIdx.x * blockDim.x + threadIdx.x;
    int stride = gridDim.x * blockDim.x;
    for (int k = begin; k < n; k += stride) {
        speed[k] *= 3;
        if (!frozen[k]) weight[k] -= speed[k];
        speed[k] += weight[k];
    }
}

void run_momentum(int* weight, int* speed, const unsigned char* frozen, int n) {
    momentum<int><<<3, 32>>>(weight, speed, frozen, n);
}

struct Body { float x, mass; };

__device__ float pull(const Body& other, float x) { return other.mass / sqrt(pow(other.x - x, 2) + 0.25); }

__global__ void gravity(const Body* bodies, float* force, float* strongest, int* source, float width, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    int j;
    float f;
    if (i < n) {
        float total = 1.0f, most = -1.0f;
        int at = -1;
        for (j = 0; j < n; j++) {
            f = bodies[j].mass;
            total += pull(bodies[j], bodies[i].x) / (1.0f + width * width);
            if (f > most) {
                most = f;
                at = j;
            }
        }
        force[i] = total;
        strongest[i] = most;
        source[i] = at;
    }
}

void run_gravity(const Body* bodies, float* force, float* strongest, int* source, float width, int n) {
    gravity<<<n / 32 + 1, 32>>>(bodies, force, strongest, source, width, n);
}

#define EACH(i, n) for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += blockDim.x * gridDim.x)

__global__ void totals(const int* x, int* sum, int* largest, int n) {
    EACH(i, n) {
        if (x[i] & 1) atomicAdd(sum, x[i] & 7);
        atomicMax(&largest[0], x[i]);
    }
}

void run_totals(const int* x, int* sum, int* largest, int n) { totals<<<(n + 63) / 64, 64>>>(x, sum, largest, n); }

__global__ void center(const short* in, short* out, int rows, int length) {
    __shared__ int total;
    const short* row = in + blockIdx.x * length;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    int sum = 0;
    for (int c = threadIdx.x; c < length; c += blockDim.x) sum += row[c];
    atomicAdd(&total, sum);
    __syncthreads();
    for (int c = threadIdx.x; c < length; c += blockDim.x) {
        int at = blockIdx.x * length + c;
        out[at] = row[c] - total / length;
    }
}

void run_center(const short* in, short* out, int rows, int length) { center<<<rows, 32>>>(in, out, rows, length); }

__global__ void row_sums(const int* a, int* __restrict__ sums, int rows, int length) {
    int r = blockIdx.x * 32 + threadIdx.x;
    if (r >= rows) return;
    sums[r] = 1;
    for (int c = 0; c < length; ++c) sums[r] += a[r * length + c] & 15;
}

void run_row_sums(const int* a, int* sums, int rows, int length) {
    row_sums<<<(rows + 31) / 32, 32>>>(a, sums, rows, length);
}

__global__ void invert(const unsigned char* in, unsigned char* out, int w, int h) {
    int x = blockIdx.x * blockDim.x + threadIdx.x;
    int y = blockIdx.y * blockDim.y + threadIdx.y;
    int at = y * w + x;
    if (x < w && y < h) out[at] = 255 - in[at];
}

void run_invert(const unsigned char* in, unsigned char* out, int w, int h) {
    invert<<<dim3((w + 3) / 4, (h + 7) / 8), dim3(4, 8)>>>(in, out, w, h);
}

__global__ void count_low(const int* keys, int* out, int rows, int length) {
    for (int r = blockIdx.x * blockDim.x + threadIdx.x; r < rows; r += gridDim.x * blockDim.x) {
        int sum = 0;
        for (int c = 0; c < length; ++c) sum += keys[r * length + c] & 3;
        out[r] = sum;
    }
}

void run_count_low(const int* keys, int* out, int rows, int length) { count_low<<<2, 32>>>(keys, out, rows, length); }

__global__ void tally(const unsigned* keys, int* counts, int n, int bins) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) atomicAdd(counts + keys[i] % bins, 1);
}

void run_tally(const unsigned* keys, int* counts, int n, int bins) {
    tally<<<(n + 255) / 256, 256>>>(keys, counts, n, bins);
}
