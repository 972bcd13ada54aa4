// Kernels that reach their memory indirectly: through stored pointers, shared allocations, textures and graphs.
#include <cstdio>
#include <vector>

struct Segment {
    int length;
    float gain;
    const float* in;
    float* out;
};

struct Node {
    int value;
    Node* next;
};

struct Tables {
    const int* order;
    const double* weights;
};

__constant__ Tables tables;
__device__ float* result;

__global__ void sum_rows(const float* const* rows, float* sums, int count, int width) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= count) return;
    float sum = 0;
    for (int k = 0; k < width; ++k) sum += rows[row][k];
    sums[row] = sum;
}

__global__ void scale_segments(const Segment* segments) {
    Segment own = segments[blockIdx.x];
    for (int i = threadIdx.x; i < own.length; i += blockDim.x) own.out[i] = own.gain * own.in[i];
}

__global__ void walk(Node** heads, int* totals, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    int total = 0;
    for (Node* node = heads[i]; node; node = node->next) total += node->value++;
    totals[i] = total;
    heads[i] = heads[i]->next;
}

__global__ void weigh(int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) result[i] = tables.weights[tables.order[i]];
}

__global__ void difference(const float* in, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = in[i + 1] - in[i - 3];
}

// The program passes `odd` one float after `even`, so the second statement reads what the first wrote.
__global__ void interleave(const float* in, float* even, float* odd, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    odd[2 * i] = in[i];
    even[2 * i] = even[2 * i + 1] * 2;
}

__global__ void fetch(cudaTextureObject_t table, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = tex1Dfetch<float>(table, n - 1 - i);
}

__global__ void gradient(cudaTextureObject_t image, float* out, int width, int height) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y;
    if (x < width) out[y * width + x] = tex2D<float>(image, x + 1.5f, y + 0.5f) - tex2D<float>(image, x + 0.5f, y + 0.5f);
}

struct Views {
    cudaTextureObject_t from;
    cudaSurfaceObject_t to;
};

__global__ void resample(Views views, int width, int height) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y;
    if (x >= width) return;
    float4 colour = tex2D<float4>(views.from, 1.7f * x / width, 1.3f * y / height);
    surf2Dwrite(colour.x + colour.w, views.to, x * sizeof(float), y);
}

__global__ void shuffle(int* ids, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) ids[i] = i * 37 % n;
}

__global__ void permute(const float* in, const int* ids, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = in[ids[i]];
}

template <class T>
T* upload(const std::vector<T>& host) {
    T* device;
    cudaMalloc(&device, host.size() * sizeof(T));
    cudaMemcpy(device, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice);
    return device;
}

float* ones(int count) { return upload(std::vector<float>(count, 1)); }

void stored_pointers(int count, int width) {
    std::vector<const float*> rows;
    for (int row = 0; row < count; ++row) rows.push_back(ones(width));
    const float** device_rows = upload(rows);
    float* sums = ones(count);
    sum_rows<<<(count + 31) / 32, 32>>>(device_rows, sums, count, width);

    float *in = ones(300), *out = upload(std::vector<float>(300));
    Segment* segments = upload(std::vector<Segment>{{100, 2, in + 200, out}, {200, 3, in, out + 100}});
    scale_segments<<<2, 64>>>(segments);

    std::vector<Node*> heads(count);
    for (int i = 0; i < 3 * count; ++i) heads[i % count] = upload(std::vector<Node>{{i, heads[i % count]}});
    Node** device_heads = upload(heads);
    int* totals = upload(std::vector<int>(count));
    walk<<<(count + 31) / 32, 32>>>(device_heads, totals, count);

    std::vector<int> order(width);
    for (int i = 0; i < width; ++i) order[i] = i * 7 % width;
    Tables host{upload(order), upload(std::vector<double>(width, 0.5))};
    float* weighed = ones(width);
    cudaMemcpyToSymbol(tables, &host, sizeof host);
    cudaMemcpyToSymbol(result, &weighed, sizeof weighed);
    weigh<<<(width + 31) / 32, 32>>>(width);
}

void shared_allocations(int n) {
    float *padded = ones(n + 8), *out = ones(n), *pairs = ones(2 * n);
    difference<<<(n + 63) / 64, 64>>>(padded + 3, out, n);
    interleave<<<(n + 63) / 64, 64>>>(out, pairs, pairs + 1, n);
}

void textures(int width, int height) {
    float *out = ones(width * height), *pitched;
    cudaTextureObject_t table, image;
    cudaTextureDesc sampling{};
    cudaResourceDesc linear{cudaResourceTypeLinear}, rows{cudaResourceTypePitch2D}, array{cudaResourceTypeArray};
    linear.res.linear = {ones(width), cudaCreateChannelDesc<float>(), width * sizeof(float)};
    cudaCreateTextureObject(&table, &linear, &sampling, nullptr);
    fetch<<<(width + 31) / 32, 32>>>(table, out, width);

    size_t pitch;
    cudaMallocPitch(&pitched, &pitch, width * sizeof(float), height);
    cudaMemset(pitched, 0, pitch * height);
    rows.res.pitch2D = {pitched, cudaCreateChannelDesc<float>(), (size_t)width, (size_t)height, pitch};
    sampling.addressMode[0] = sampling.addressMode[1] = cudaAddressModeClamp;
    cudaCreateTextureObject(&image, &rows, &sampling, nullptr);
    gradient<<<dim3((width + 31) / 32, height), 32>>>(image, out, width, height);

    Views views;
    std::vector<unsigned> colours(width * height);
    for (int i = 0; i < width * height; ++i) colours[i] = i * 2654435761u;
    cudaChannelFormatDesc bytes = cudaCreateChannelDesc<uchar4>(), floats = cudaCreateChannelDesc<float>();
    cudaMallocArray(&array.res.array.array, &bytes, width, height);
    cudaMemcpy2DToArray(array.res.array.array, 0, 0, colours.data(), 4 * width, 4 * width, height, cudaMemcpyHostToDevice);
    sampling.addressMode[0] = sampling.addressMode[1] = cudaAddressModeWrap;
    sampling.filterMode = cudaFilterModeLinear, sampling.readMode = cudaReadModeNormalizedFloat, sampling.normalizedCoords = 1;
    cudaCreateTextureObject(&views.from, &array, &sampling, nullptr);
    cudaMallocArray(&array.res.array.array, &floats, width, height, cudaArraySurfaceLoadStore);
    cudaCreateSurfaceObject(&views.to, &array);
    resample<<<dim3((width + 31) / 32, height), 32>>>(views, width, height);
}

void graph(int n) {
    float *in = ones(n), *out = upload(std::vector<float>(n));
    int* ids = upload(std::vector<int>(n, -1 << 30));
    cudaStream_t stream;
    cudaGraph_t recorded;
    cudaGraphExec_t ready;
    cudaStreamCreate(&stream);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    shuffle<<<(n + 63) / 64, 64, 0, stream>>>(ids, n);
    permute<<<(n + 63) / 64, 64, 0, stream>>>(in, ids, out, n);
    cudaStreamEndCapture(stream, &recorded);
    cudaGraphInstantiate(&ready, recorded, 0);
    cudaGraphDestroy(recorded);
    for (int turn = 0; turn < 5; ++turn) cudaGraphLaunch(ready, stream);
}

int main(int argc, char**) {
    stored_pointers(5 * argc, 50 * argc);
    shared_allocations(200 * argc);
    textures(40 * argc, 12 * argc);
    graph(100 * argc);
    cudaError_t status = cudaDeviceSynchronize();
    if (!status) status = cudaGetLastError();
    puts(cudaGetErrorString(status));
    return status;
}
