// Follows an edited examples/hgemm.cu. Small whole numbers make every sum exact.
#include <cstdio>
#include <vector>

int main() {
    const int m = 264, n = 520, k = 72;
    std::vector<half> a(m * k), b(k * n), c(m * n);
    for (int i = 0; i < m * k; ++i) a[i] = __int2half_rn(i % 7 - 3);
    for (int i = 0; i < k * n; ++i) b[i] = __int2half_rn(i % 11 - 5);
    half* on_device;
    cudaMalloc(&on_device, sizeof(half) * (m * k + k * n + m * n));
    cudaMemcpy(on_device, a.data(), sizeof(half) * m * k, cudaMemcpyHostToDevice);
    cudaMemcpy(on_device + m * k, b.data(), sizeof(half) * k * n, cudaMemcpyHostToDevice);
    launch_hgemm(on_device, on_device + m * k, on_device + m * k + k * n, m, n, k);
    cudaMemcpy(c.data(), on_device + m * k + k * n, sizeof(half) * m * n, cudaMemcpyDeviceToHost);
    int wrong = 0;
    for (int i = 0; i < m * n; ++i) {
        float sum = 0;
        for (int j = 0; j < k; ++j) sum += __half2float(a[i / n * k + j]) * __half2float(b[j * n + i % n]);
        wrong += sum != __half2float(c[i]);
    }
    printf("wgmma %d, wrong %d, error %d", hgemm_wgmma::is_built(hgemm_sm90), wrong, cudaGetLastError());
}
