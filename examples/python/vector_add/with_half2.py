"""A submission in CUDA: each thread adds four half2 pairs."""

from torch.utils.cpp_extension import load_inline

CUDA = r"""
#include <cuda_fp16.h>

struct alignas(16) Eight { __half2 pairs[4]; };

__global__ void add_halves(const __half* first, const __half* second, __half* total, long count) {
    long start = 8 * (blockIdx.x * (long)blockDim.x + threadIdx.x);
    if (start + 8 <= count) {
        Eight sums = *(const Eight*)(first + start), others = *(const Eight*)(second + start);
        for (int i = 0; i < 4; ++i) sums.pairs[i] = __hadd2(sums.pairs[i], others.pairs[i]);
        *(Eight*)(total + start) = sums;
    } else {
        for (long i = start; i < count; ++i) total[i] = __hadd(first[i], second[i]);
    }
}

void add(torch::Tensor first, torch::Tensor second, torch::Tensor total) {
    long count = total.numel();
    add_halves<<<(count + 2047) / 2048, 256>>>(
        (const __half*)first.data_ptr(), (const __half*)second.data_ptr(), (__half*)total.data_ptr(), count);
}
"""

extension = load_inline(
    name="add_halves",
    cpp_sources="void add(torch::Tensor first, torch::Tensor second, torch::Tensor total);",
    cuda_sources=CUDA,
    functions=["add"],
)


def custom_kernel(data):
    extension.add(*data)
    return data[2]
