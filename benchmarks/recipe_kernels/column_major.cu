// C += A B in double precision, column-major with leading dimensions, accumulated in place.
__global__ void dgemm(int m, int n, int k, const double* a, int lda, const double* b, int ldb, double* c, int ldc) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= m * n) return;
    const int i = index % m, j = index / m;
    for (int p = 0; p < k; ++p) c[i + j * ldc] += a[i + p * lda] * b[p + j * ldb];
}

void launch(int m, int n, int k, const double* a, int lda, const double* b, int ldb, double* c, int ldc) {
    dgemm<<<(m * n + 255) / 256, 256>>>(m, n, k, a, lda, b, ldb, c, ldc);
}
