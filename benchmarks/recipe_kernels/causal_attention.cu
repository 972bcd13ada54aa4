#include <cuda_fp16.h>

#define DIM 128

// Heads are interleaved: each tensor is [seq, heads, DIM].
// kopt: arg q[seq, heads, 128]; k[seq, heads, 128]; v[seq, heads, 128]; out[seq, heads, 128]
__global__ void causal(const half* q, const half* k, const half* v, half* out, int heads, int seq) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x, h = blockIdx.y;
    if (i >= seq) return;
    float acc[DIM] = {}, peak = -1e30f, total = 0.0f;
    for (int j = 0; j <= i; ++j) {
        float dot = 0.0f;
        for (int d = 0; d < DIM; ++d) dot += __half2float(q[(i * heads + h) * DIM + d]) * __half2float(k[(j * heads + h) * DIM + d]);
        const float score = dot / sqrtf(DIM), next = fmaxf(peak, score);
        const float decay = expf(peak - next), weight = expf(score - next);
        for (int d = 0; d < DIM; ++d) acc[d] = acc[d] * decay + weight * __half2float(v[(j * heads + h) * DIM + d]);
        total = total * decay + weight;
        peak = next;
    }
    for (int d = 0; d < DIM; ++d) out[(i * heads + h) * DIM + d] = __float2half(acc[d] / total);
}

void launch(const half* q, const half* k, const half* v, half* out, int heads, int seq) {
    causal<<<dim3((seq + 63) / 64, heads), 64>>>(q, k, v, out, heads, seq);
}
