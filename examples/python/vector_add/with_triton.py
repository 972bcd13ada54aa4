"""A submission in Triton, whose autotuner chooses the tile."""

import triton
import triton.language as tl

TILES = [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in ((1024, 4), (4096, 8))]


@triton.autotune(TILES, key=["count"])
@triton.jit
def add(first, second, total, count, BLOCK: tl.constexpr):  # noqa: N803
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    tl.store(total + places, tl.load(first + places, mask=inside) + tl.load(second + places, mask=inside), mask=inside)


def custom_kernel(data):
    first, second, total = data
    count = total.numel()
    add[lambda tile: (triton.cdiv(count, tile["BLOCK"]),)](first, second, total, count)
    return total
