"""A Python file with two extensions that reuse each other's names."""

MODEL = '''\
import torch
from torch.utils.cpp_extension import load_inline

TILE = 32
add_source = """
#include <torch/extension.h>
#define TILE 128
__global__ void add_one(float* x, int n) {
    int i = blockIdx.x * TILE + threadIdx.x;
    if (i < n) x[i] += 1.0f;
}
void add(torch::Tensor x) { add_one<<<(x.numel() + TILE - 1) / TILE, TILE>>>(x.data_ptr<float>(), x.numel()); }
"""
adder = load_inline("adder", "void add(torch::Tensor x);", add_source, functions=["add"])

kernel = f"""
/* é😀 */ __global__ void flip(const float* x, float* y, int n) {{
    __shared__ float tile[TILE][TILE];
    int column = blockIdx.x * TILE + threadIdx.x, row = blockIdx.y * TILE + threadIdx.y;
    if (row < n && column < n) tile[threadIdx.y][threadIdx.x] = x[row * n + column];
    __syncthreads();
    column = blockIdx.y * TILE + threadIdx.x, row = blockIdx.x * TILE + threadIdx.y;
    if (row < n && column < n) y[row * n + column] = tile[threadIdx.x][threadIdx.y];
}}

torch::Tensor run(torch::Tensor x) {{
    auto y = torch::empty_like(x);
    int n = x.size(0);
    dim3 block(TILE, TILE), grid((n + TILE - 1) / TILE, (n + TILE - 1) / TILE);
    flip<<<grid, block>>>(x.data_ptr<float>(), y.data_ptr<float>(), n);
    return y;
}}
"""
constants = f"constexpr int TILE = {TILE};\\n"
flipper = load_inline("flipper", "torch::Tensor run(torch::Tensor x);", [constants, kernel], functions=["run"])
raise SystemExit("kopt must not run this file")
'''


def line_with(needle, text=MODEL):
    return text[: text.index(needle)].count("\n") + 1
