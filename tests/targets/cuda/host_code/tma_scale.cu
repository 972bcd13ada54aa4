#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime.h>
#include <cstdint>

__global__ void scale(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] * 2;
}

__global__ void scale_tiles(const __grid_constant__ CUtensorMap from, float* y, int n) {
#if __CUDA_ARCH__ >= 900
    __shared__ alignas(128) float tile[256];
    __shared__ uint64_t barrier;
    const unsigned flag = __cvta_generic_to_shared(&barrier), target = __cvta_generic_to_shared(tile);
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(flag) : "memory");
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 1024;" ::"r"(flag) : "memory");
        asm volatile("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3}], [%2];"
                     ::"r"(target), "l"(&from), "r"(flag), "r"(blockIdx.x * 256) : "memory");
    }
    __syncthreads();
    unsigned done;
    do {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(flag) : "memory");
    } while (!done);
    int i = blockIdx.x * 256 + threadIdx.x;
    if (i < n) y[i] = tile[threadIdx.x] * 2;
#endif
}

static bool describe(CUtensorMap* map, const float* x, int n) {
    static PFN_cuTensorMapEncodeTiled_v12000 encode = nullptr;
    if (!encode) cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000, cudaEnableDefault);
    const cuuint64_t sizes[] = {cuuint64_t(n)}, strides[] = {0};
    const cuuint32_t box[] = {256}, steps[] = {1};
    return encode(map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 1, (void*)x, sizes, strides, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

void run(const float* x, float* y, int n, cudaStream_t stream) {
    int major;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
    CUtensorMap map;
    if (major >= 9 && describe(&map, x, n)) {
        scale_tiles<<<(n + 255) / 256, 256, 0, stream>>>(map, y, n);
    } else {
        scale<<<(n + 255) / 256, 256, 0, stream>>>(x, y, n);
    }
}
