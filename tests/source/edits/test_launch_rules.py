"""An edit leaves no name of the old launch frozen, and no statement of it dead."""

import pytest

from kopt_daemon.core.source import Source
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.edits.rewrite import merge_proposal
from kopt_daemon.source.edits.rules import rule_violation

SIZED = """\
constexpr int kRows = 64, kCols = 512;
template <int Rows, int Cols>
__global__ void k(float* x) {
    int col = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;
    if (col < Cols) x[row * Cols + col] = 0;
}
void run(float* x) { k<kRows, kCols><<<dim3((kCols + 7) / 8, kRows), 8>>>(x); }
"""
SQUARE = """\
#define N 512
#define TILE 16
__global__ void k(float* x) {
    int i = blockIdx.x * TILE + threadIdx.x;
    for (int j = 0; j < N; ++j) x[i] += j;
}
void run(float* x) { k<<<N / TILE, TILE>>>(x); }
"""
CHOSEN = """\
__global__ void k(float* x, int n) { x[blockIdx.x * blockDim.x + threadIdx.x] = n; }
void run(float* x, int n, int threads) { k<<<n / threads, threads>>>(x, n); }
"""
GRID = "dim3((kCols + 7) / 8, kRows), 8"
EACH = "#define EACH(j, n) for (int j = blockIdx.x; j < n; j += gridDim.x)\n"
LOOPED = ("if (col < Cols)", "for (; col < Cols; col += blockDim.x)")


def violation(text, *edits):
    source = Source(path="/project/k.cu", text=text)
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    return rule_violation(source, find_kernels(source)[0], source.edited(text))


@pytest.mark.parametrize(
    ("text", "edits", "name"),
    [
        (SIZED, [(GRID, "dim3(2, kRows), 256")], "kCols"),
        (SIZED, [(GRID, "dim3(kCols / 256, 64), 256")], "kRows"),
        (SIZED, [(GRID, "dim3(1, 64), 256"), LOOPED], "kRows"),
        (SIZED.replace("constexpr int", "enum {").replace("512;", "512 };"), [(GRID, "dim3(64, kRows), 8")], "kCols"),
        (SIZED.replace("void run", "template <int kCols> void run"), [(GRID, "dim3(64, kRows), 8")], "kCols"),
        (
            SIZED.replace("kRows, kCols>", "kCols, kCols>").replace("kRows)", "kCols)"),
            [("kCols), 8", "512), 8")],
            "kCols",
        ),
        (SQUARE, [("N / TILE", "512 / TILE")], "N"),
        (SQUARE, [("N / TILE, TILE", "N / 16, 16")], "TILE"),
        (CHOSEN, [("n / threads, threads", "n / 256, 256")], "threads"),
        (CHOSEN, [("threads, threads>>>", "threads, 256>>>")], "threads"),
    ],
)
def test_a_name_that_the_launch_followed_may_not_become_its_value(text, edits, name):
    assert f"in terms of `{name}`" in violation(text, *edits)


@pytest.mark.parametrize(
    ("text", "edits"),
    [
        (SIZED, [(GRID, "dim3((kCols + 255) / 256, kRows), 256")]),
        (SIZED, [(GRID, "dim3(1, kRows), 256"), LOOPED]),
        (SQUARE, [("* TILE", "* blockDim.x"), ("N / TILE, TILE", "N / 64, 64")]),
        (
            SQUARE,
            [("N / TILE", "132"), ("for (int j = 0; j < N; ++j)", "EACH(j, N)"), ("#define N", EACH + "#define N")],
        ),
        (
            "#define PER 4\n"
            + SQUARE.replace("* TILE", "* TILE * PER").replace("k<<<N / TILE", "dim3 g(N / (TILE * PER)); k<<<g"),
            [("* TILE * PER", "* TILE"), ("(TILE * PER)", "TILE")],
        ),
        (CHOSEN, [("n / threads", "n / (4 * threads)")]),
    ],
)
def test_a_launch_may_drop_a_name_that_the_kernel_loops_over_or_no_longer_needs(text, edits):
    assert violation(text, *edits) is None


KERNEL = "__global__ void k(float* x, int n) { x[n] = 0; }\n"
OPT_IN = "cudaFuncSetAttribute(k, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536);"


def launcher(body):
    return "void run(float* x, int n) {\n" + "".join(f"    {line}\n" for line in body.split("|")) + "}\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("dim3 b(min(n, 1024));|if (n % 32 != 0) b.x = 1024;|k<<<n, b>>>(x, n);", "k<<<n, 256>>>(x, n);"),
        ("int g = n, b = 32;|if (n > 9) {|    g = 9;|    b *= 2;|} else b = 8;|k<<<g, b>>>(x, n);",
         "k<<<n, 256>>>(x, n);"),
        ("int g = 1, b = 32;|if (n > 9) { g = 9; b = 64; }|k<<<n, b>>>(x, n);|j<<<g, 1>>>();",
         "int g = 1, b = 32;|if (n > 9) { g = 9; b = 64; }|k<<<n, 256>>>(x, n);|j<<<g, 1>>>();"),
        ("int b = 8;|j<<<1, b>>>();|b = 32;|k<<<n, b>>>(x, n);",
         "int b = 8;|j<<<1, b>>>();|b = 256;|k<<<n, b>>>(x, n);"),
        ("dim3 b(8);|k<<<n, b>>>(x, n);|b = dim3(4);|j<<<1, b>>>();",
         "dim3 b(256);|k<<<n, b>>>(x, n);|b = dim3(4);|j<<<1, b>>>();"),
        ("int b = 8;|if (n) { b = 32; k<<<n, b>>>(x, n); }|j<<<1, b>>>();",
         "int b = 8;|if (n) { b = 32; k<<<n, 256>>>(x, n); }|j<<<1, b>>>();"),
        (f"{OPT_IN}|k<<<n, 256, 65536>>>(x, n);", "k<<<n, 256, 0>>>(x, n);"),
    ],
)  # fmt: skip
def test_what_fed_only_the_old_geometry_goes_with_it(before, after):
    source = Source(path="/project/k.cu", text=KERNEL + launcher(before))
    kernel = find_kernels(source)[0]
    merged = merge_proposal(source, kernel, f"// kopt: launch <<<n, 256, 0>>>\n{KERNEL}")
    assert merged.text == KERNEL + launcher(after)
    assert rule_violation(source, kernel, merged) is None


def test_a_proposals_own_launcher_loses_the_variables_that_it_no_longer_reads():
    above = "int unused = 0;|const int b = 32;|int g = n / b;|"
    source = Source(path="/project/k.cu", text=KERNEL + launcher(above + "k<<<g, b>>>(x, n);"))
    merged = merge_proposal(source, find_kernels(source)[0], launcher(above + "k<<<n, 64>>>(x, n);"))
    assert merged.text == KERNEL + launcher("int unused = 0;|k<<<n, 64>>>(x, n);")


def test_a_tile_that_the_kernel_is_passed_may_go_once_it_is_ignored():
    text = """\
__global__ void k(float* x, int n, int tile) { x[blockIdx.x * tile + threadIdx.x] = n; }
void run(float* x, int n) {
    int tile = 2;
    k<<<n / tile, tile>>>(x, n, tile);
}
"""
    launch = ("<<<n / tile, tile>>>", "<<<n / 2, 2>>>")
    assert "in terms of `tile`" in violation(text, launch)
    assert violation(text, launch, ("blockIdx.x * tile", "blockIdx.x * blockDim.x")) is None
