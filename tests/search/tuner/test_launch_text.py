"""The tuner writes a new geometry in the old launch's own names, and within the old launch's limits."""

import pytest

from kopt_daemon.workload.binding import geometry_of
from tests.search.tuner.tuned import Tuned

pytestmark = pytest.mark.asyncio

LINE = """\
__global__ void k(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 2 * x[i];
}
"""
PLANE = """\
__global__ void k(const float* x, float* y, int h, int w) {
    int col = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row < h && col < w) y[col * h + row] = x[row * w + col];
}
void run(const float* x, float* y, int h, int w) {
    dim3 block(32, 32);
    k<<<dim3((w + 31) / 32, (h + 31) / 32), block>>>(x, y, h, w);
}
"""
FIXED = "constexpr int kCount = 4096;\n" + LINE.replace(", int n", "").replace("< n", "< kCount")
STRIDED = """\
#define SMS 132
__global__ void k(const float* x, float* y, int n) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) y[i] = x[i];
}
"""
BY_MACRO = """\
#define SMS 132
#define EACH(i, n) \\
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += blockDim.x * gridDim.x)
__global__ void k(const float* x, float* y, int n) {
    EACH(i, n) { y[i] = x[i]; }
}
"""
ROWS = """\
__global__ void k(const float* x, float* y, int n) {
    extern __shared__ float part[];
    part[threadIdx.x] = 0;
    for (int j = threadIdx.x; j < 4096; j += blockDim.x) part[threadIdx.x] += x[blockIdx.x * 4096 + j];
    __syncthreads();
    atomicAdd(&y[blockIdx.x], part[threadIdx.x]);
}
"""
WIDER, FOUR = {"block-shape": "256"}, {"coarsen-by": "x4"}


def program(kernel, statements):
    return kernel + "void run(const float* x, float* y, int n, int t) {\n" + statements.replace("|", "\n") + "\n}\n"


@pytest.mark.parametrize(
    ("kernel", "before", "config", "after"),
    [
        (FIXED, "k<<<(kCount + 63) / 64, 64>>>(x, y);", WIDER, "k<<<(kCount + 255) / 256, 256>>>(x, y);"),
        (FIXED, "k<<<kCount / 64, 64>>>(x, y);", WIDER, "k<<<(kCount + 255) / 256, 256>>>(x, y);"),
        (FIXED, "k<<<kCount / 64, 64>>>(x, y);", {"block-shape": "32"}, "k<<<kCount / 32, 32>>>(x, y);"),
        (FIXED, "int b = 64;|k<<<kCount / b + 1, b>>>(x, y);", {"block-shape": "32"},
         "int b = 32;|k<<<kCount / b + 1, b>>>(x, y);"),
        (LINE, "k<<<(n - 1) / 64 + 1, 64>>>(x, y, n);", WIDER, "k<<<(n - 1) / 256 + 1, 256>>>(x, y, n);"),
        (LINE, "k<<<(n + t - 1) / t, t>>>(x, y, n);", FOUR,
         "k<<<(n + t * kItemsPerThread - 1) / (t * kItemsPerThread), t>>>(x, y, n);"),
        (LINE, "dim3 b(64), g;|g.x = ceil(n / (float)b.x);|k<<<g, b>>>(x, y, n);", WIDER,
         "dim3 b(256), g;|g.x = ceil(n / (float)b.x);|k<<<g, b>>>(x, y, n);"),
        (LINE, "const int b = 64;|int g = (n + b - 1) / b;|dim3 grid(g), block(b);|k<<<grid, block>>>(x, y, n);", WIDER,
         "const int b = 256;|int g = (n + b - 1) / b;|dim3 grid(g), block(b);|k<<<grid, block>>>(x, y, n);"),
        (LINE, "int b = 64;|k<<<(n + b - 1) / b, b>>>(x, y, n);|j<<<1, b>>>();", WIDER,
         "int b = 64;|k<<<(n + 255) / 256, 256>>>(x, y, n);|j<<<1, b>>>();"),
        (LINE, "int g = t;|j<<<g, 1>>>();|if (x) {|g = (n + 63) / 64;|k<<<g, 64>>>(x, y, n);|}", WIDER,
         "int g = t;|j<<<g, 1>>>();|if (x) {|g = (n + 255) / 256;|k<<<g, 256>>>(x, y, n);|}"),
        (BY_MACRO, "k<<<SMS, 64>>>(x, y, n);", {"grid-scale": "2"}, "k<<<SMS * 2, 64>>>(x, y, n);"),
        (STRIDED, "k<<<SMS * 4, 64>>>(x, y, n);", {"grid-scale": "2"}, "k<<<(SMS * 4) * 2, 64>>>(x, y, n);"),
        (ROWS, "int b = 64;|size_t bytes = b * sizeof(*x);|k<<<n, b, bytes>>>(x, y, n);", WIDER,
         "int b = 256;|size_t bytes = b * sizeof(*x);|k<<<n, b, bytes>>>(x, y, n);"),
    ],
)  # fmt: skip
async def test_a_launch_keeps_its_names_and_its_formula(tmp_path, kernel, before, config, after):
    built = await Tuned(tmp_path, program(kernel, before)).variant(config)
    assert built.source.text.endswith(program("", after))


@pytest.mark.parametrize(
    ("above", "statements"),
    [
        ("", "k<<<(n + t - 1) / t, t>>>(x, y, n);"),
        ("#ifndef T\n#define T 64\n#endif\n", "k<<<(n + T - 1) / T, T>>>(x, y, n);"),
        ("", "k<<<(n + 63) / 64, 64>>>(x, y, n);|k<<<(n + 511) / 512, 512>>>(x, y, n);"),
    ],
    ids=["by a caller", "by the build", "by each launch"],
)
async def test_a_block_that_others_choose_is_neither_changed_nor_counted_on(tmp_path, above, statements):
    knobs = Tuned(tmp_path, program(above + LINE, statements)).knobs
    assert set(knobs) == {"vectorize", "coarsen-by", "launch-bounds"}
    assert knobs["launch-bounds"] == ("loose", "full")


async def test_a_constant_that_only_gives_the_block_takes_the_new_size(tmp_path):
    text = program("#define T 64\n" + LINE, "k<<<(n + T - 1) / T, T>>>(x, y, n);")
    built = await Tuned(tmp_path, text).variant({**WIDER, "launch-bounds": "loose"})
    assert built.source.text == text.replace("T 64", "T 256").replace("void k", "void __launch_bounds__(T, 1) k")


async def test_a_constant_that_the_new_launch_has_no_use_for_is_removed(tmp_path):
    text = "#define SIDE 32\n" + PLANE.replace("(32, 32)", "(SIDE, SIDE)").replace("31) / 32", "SIDE - 1) / SIDE")
    assert "SIDE" not in (await Tuned(tmp_path, text).variant({"block-shape": "16x32"})).source.text


@pytest.mark.parametrize(
    "config",
    [
        {"block-shape": "64x4"},
        {"swap-axes": "y"},
        {"swap-axes": "y", "block-shape": "8x16", "coarsen-by": "y4"},
        {"swap-axes": "y", "stage-store": "8"},
    ],
    ids=str,
)
async def test_a_variant_launches_at_the_originals_tallest_and_widest(tmp_path, config):
    built = await Tuned(tmp_path, PLANE).variant(config)
    for shape in ({"h": 65535 * 32, "w": 1}, {"h": 1, "w": 2**30}):
        assert max(geometry_of(built.builds[0], shape).grid[1:]) <= 65535


async def test_a_smaller_tile_constant_keeps_the_tallest_launch(tmp_path):
    text = "#define TILE 32\n" + PLANE.replace("(32, 32)", "(TILE, TILE)").replace("31) / 32", "TILE - 1) / TILE")
    tuned = Tuned(tmp_path, text.replace("blockDim.x", "TILE").replace("blockDim.y", "TILE"))
    built = await tuned.variant({"TILE": "8"})
    assert geometry_of(built.builds[0], {"h": 65535 * 32, "w": 1}).grid == (1, 65535, 4)


async def test_a_kernel_with_no_guard_gets_no_surplus_threads(tmp_path):
    tuned = Tuned(tmp_path, program(FIXED.replace("if (i < kCount) ", ""), "k<<<kCount / 128, 128>>>(x, y);"))
    assert tuned.knobs["block-shape"] == ("64", "32")
    assert "coarsen-by" not in tuned.knobs


async def test_a_shared_constant_that_counts_the_threads_is_not_dropped(tmp_path):
    kernel = "#define B 8\n#define T 64\n" + FIXED.replace("if (i < kCount) ", "")
    assert "block-shape" not in Tuned(tmp_path, program(kernel, "k<<<B, T>>>(x, y);|j<<<B, T>>>();")).knobs


async def test_a_block_does_not_outgrow_shared_memory_that_does_not_follow_it(tmp_path):
    tuned = Tuned(tmp_path, program(ROWS, "k<<<n, 64, 512>>>(x, y, n);"))
    assert await tuned.space.render(WIDER) is None


async def test_bins_keep_the_constant_that_sizes_them(tmp_path):
    kernel = "constexpr int kBins = 64;\n" + LINE.replace(
        "y[i] = 2 * x[i]", "atomicAdd(&y[(i * 2654435761u >> 8) % kBins], x[i])"
    )
    tuned = Tuned(
        tmp_path, program(kernel, "cudaMemset(y, 0, kBins * sizeof(float));|k<<<(n + 63) / 64, 64>>>(x, y, n);")
    )
    assert "__shared__ float block_y[kBins];" in (await tuned.variant({"private-bins": "on"})).source.text
