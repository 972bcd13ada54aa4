// `kopt doctor` compiles this to show that the compiler and its headers work.
#include <cuda_fp16.h>

__global__ void probe(__half* x) { x[threadIdx.x] = __float2half(1.0f); }
