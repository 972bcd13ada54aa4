#include <cuda_bf16.h>

// A linear layer with a bias and a ReLU. Weights are [outputs, inputs].
__global__ void linear(__nv_bfloat16* out, const __nv_bfloat16* in, const __nv_bfloat16* weight, const float* bias,
                       int tokens, int outputs, int inputs) {
    int t = blockIdx.x * blockDim.x + threadIdx.x;
    int o = blockIdx.y * blockDim.y + threadIdx.y;
    if (t < tokens && o < outputs) {
        const __nv_bfloat16* x = in + (size_t)t * inputs;
        const __nv_bfloat16* w = weight + (size_t)o * inputs;
        float value = bias[o];
        for (int i = 0; i < inputs; i++) {
            value += __bfloat162float(x[i]) * __bfloat162float(w[i]);
        }
        out[(size_t)t * outputs + o] = __float2bfloat16(fmaxf(value, 0.0f));
    }
}

void forward(__nv_bfloat16* out, const __nv_bfloat16* in, const __nv_bfloat16* weight, const float* bias, int tokens,
             int outputs, int inputs, cudaStream_t stream) {
    dim3 block(16, 16);
    dim3 grid((tokens + 15) / 16, (outputs + 15) / 16);
    linear<<<grid, block, 0, stream>>>(out, in, weight, bias, tokens, outputs, inputs);
}
