constexpr int kRadius = 2;

// The mean of a 5x5 window, with the edge's pixels repeated.
__global__ void blur(const unsigned char* in, unsigned char* out, int w, int h) {
    const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= w || y >= h) return;
    int total = 0;
    for (int j = -kRadius; j <= kRadius; ++j) {
        for (int i = -kRadius; i <= kRadius; ++i) total += in[min(max(y + j, 0), h - 1) * w + min(max(x + i, 0), w - 1)];
    }
    out[y * w + x] = total / 25;
}

void launch(const unsigned char* in, unsigned char* out, int w, int h) {
    blur<<<dim3((w + 15) / 16, (h + 15) / 16), dim3(16, 16)>>>(in, out, w, h);
}
