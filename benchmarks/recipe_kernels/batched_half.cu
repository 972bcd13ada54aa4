#include <cuda_fp16.h>

// C = alpha * A^T B + beta * C for each of a batch, with float results.
__global__ void batched(const half* A, const half* B, float* C, int M, int N, int K, float alpha, float beta) {
  const size_t b = blockIdx.z;
  const int i = blockIdx.y * blockDim.y + threadIdx.y, j = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= M || j >= N) return;
  A += b * K * M;
  B += b * K * N;
  C += b * M * N;
  float dot = 0;
  for (int k = 0; k < K; ++k) dot = fmaf(__half2float(A[k * M + i]), __half2float(B[k * N + j]), dot);
  C[i * N + j] = alpha * dot + beta * C[i * N + j];
}

void launch(const half* A, const half* B, float* C, int batch, int M, int N, int K, float alpha, float beta) {
  batched<<<dim3((N + 31) / 32, (M + 7) / 8, batch), dim3(32, 8)>>>(A, B, C, M, N, K, alpha, beta);
}
