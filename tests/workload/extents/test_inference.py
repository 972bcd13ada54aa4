import pytest

from kopt_daemon.workload.extents.inference import infer_extents
from kopt_daemon.workload.extents.polynomial import scan
from kopt_daemon.workload.extents.prober import Prober
from tests.ptx.traced import compiled, dimensions, launch_of

FLAT = "int i = blockIdx.x * blockDim.x + threadIdx.x;"
PLANE = FLAT + "int j = blockIdx.y * blockDim.y + threadIdx.y;"
COVER = "(n + 255) / 256"


def infer(signature, body, grid=COVER, block="256", seen=None, before=""):
    text = f"{before}\n__global__ void k({signature}) {{ {body} }}"
    return infer_extents(compiled(text), lambda shape: launch_of(text, grid, block, shape), dimensions(text), seen)


def check(found, assuming=(), **expected):
    assert found.reason is None
    assert {name: extent.items(1) for name, extent in found.buffers.items()} == expected
    assert found.assumptions == assuming


def test_offsets_and_halves():
    body = FLAT + "if (i < n) y[i] = x[i + 1] - x[i]; if (i < n / 2) h[i] = x[2 * i];"
    found = infer("float* x, float* y, float* h, float* unused, int n", body)
    check(found, x="n + 1", y="n", h="n // 2", unused="1")
    assert [extent.written for extent in found.buffers.values()][:2] == [False, True]


def test_a_record_is_whole_though_its_last_field_is_skipped():
    body = FLAT + "if (i < n) y[i] = xyzw[4 * i] + xyzw[4 * i + 2] + every_fourth[4 * i];"
    check(
        infer("float* xyzw, float* every_fourth, float* y, int n", body), xyzw="n * 4", every_fourth="n * 4 - 3", y="n"
    )


def test_a_leading_dimension_must_cover_a_row():
    body = PLANE + "if (j < rows && i < cols) a[j * ld + i] = 0;"
    found = infer("float* a, int rows, int cols, int ld", body, "(cols + 15) / 16;(rows + 15) / 16", "16;16")
    check(found, ("ld >= cols",), a="rows * ld + cols - ld")


def test_one_partial_for_each_block():
    body = FLAT + "float v = i < n ? x[i] : 0; if (threadIdx.x == 0) part[blockIdx.x] = v;"
    check(infer("float* x, float* part, int n", body), x="n", part="(n + 255) // 256")


def test_grid_stride_loop_under_a_fixed_grid():
    body = FLAT + "for (; i < a * b * c; i += gridDim.x * blockDim.x) x[i] = 1; part[blockIdx.x] = 0;"
    check(infer("float* x, float* part, int a, int b, int c", body, "120"), x="a * b * c", part="120")


def test_bytes_index_256_bins():
    check(infer("uint8_t* x, unsigned* bins, int n", FLAT + "if (i < n) atomicAdd(bins + x[i], 1);"), x="n", bins="256")


def test_tiles_without_bounds_checks_need_divisibility():
    body = """__shared__ float s[2][16][16]; float sum = 0; int x = threadIdx.x, y = threadIdx.y;
        for (int t = 0; t < K; t += 16) {
            s[0][y][x] = A[j * K + t + x]; s[1][y][x] = B[(t + y) * N + i]; __syncthreads();
            for (int u = 0; u < 16; ++u) sum += s[0][y][u] * s[1][u][x];
            __syncthreads();
        }
        C[j * N + i] = sum;"""
    found = infer("float* A, float* B, float* C, int M, int N, int K", PLANE + body, "N / 16;(M + 15) / 16", "16;16")
    check(found, ("M % 16 == 0", "N % 16 == 0", "K % 16 == 0"), A="M * K", B="N * K", C="M * N")


def test_tensor_core_tiles():
    body = """using namespace nvcuda::wmma; int row = blockIdx.y * 16, col = blockIdx.x * 16;
        fragment<matrix_a, 16, 16, 16, half, row_major> a; fragment<matrix_b, 16, 16, 16, half, col_major> b;
        fragment<accumulator, 16, 16, 16, float> c; fill_fragment(c, 0);
        for (int t = 0; t < K; t += 16) {
            load_matrix_sync(a, A + row * K + t, K); load_matrix_sync(b, B + col * K + t, K); mma_sync(c, a, b, c);
        }
        store_matrix_sync(C + row * N + col, c, N, mem_row_major);"""
    signature = "half* A, half* B, float* C, int M, int N, int K"
    found = infer(signature, body, "(N + 15) / 16;(M + 15) / 16", "32", before="#include <mma.h>")
    check(found, ("M % 16 == 0", "N % 16 == 0", "K % 16 == 0"), A="M * K", B="N * K", C="M * N")


def test_vector_loads_need_aligned_rows():
    body = "for (int i = threadIdx.x * 4; i < n; i += 128) *(float4*)(x + blockIdx.x * n + i) = float4{};"
    found = infer("float* x, int m, int n", body, "m", "32")
    check(found, ("n % 4 == 0",), x="m * n")


def test_vector_items():
    found = infer("float4* x, int n", FLAT + "if (i < n) x[i].y = 0;")
    assert found.buffers["x"].items(4) == "n"


def test_an_assertion_is_obeyed():
    check(infer("float* x, int n", FLAT + "if (n % 8) __trap(); if (i < n) x[i] = 0;"), ("n % 8 == 0",), x="n")


def test_a_fixed_array_limits_a_dimension():
    body = "__shared__ float s[200]; for (int i = 0; i < n; ++i) s[i] = x[i]; x[0] = s[n / 2];"
    check(infer("float* x, int n", body, "1", "1"), ("n <= 200",), x="n")


def test_a_formula_that_fails_only_at_large_sizes_is_refused_or_said_to_be_cut_short():
    kernel = "float* x, float* part, int n", FLAT + "if (i < n) part[i >> 20] = x[i];"
    assert "no simple function of `n`" in infer(*kernel).reason
    found = infer(*kernel, seen={"n": 5000})
    check(found, (f"n <= {17 << 15}",), x="n", part="1")
    assert found.pinned == ("n",)


def test_idle_blocks_at_the_end_of_a_grid_are_no_limit():
    body = FLAT + "int r = i / (w + 2), c = i % (w + 2); if (r >= 1 && r <= h && c >= 1 && c <= w) x[i] = 0;"
    check(infer("float* x, int w, int h", body, "((w + 3) * (h + 5) + 255) / 256"), x="w * h + h * 2 + w + 1")


def test_a_size_that_is_rounded_up_to_a_large_tile_gets_no_limit():
    body = "for (int c = 0; c < (n + 1023) / 1024; ++c) x[c * 256 + threadIdx.x] = 0;"
    assert not any("<=" in each for each in infer("float* x, int n", body, "1").assumptions)


def test_a_load_that_loaded_positions_select_may_reach_the_end():
    body = FLAT + "if (i < rows * n) y[i] = abs(i % n - centre[i / n]) > 2 ? 0 : x[i];"
    found = infer("float* x, int* centre, float* y, int rows, int n", body, "(rows * n + 255) / 256")
    check(found, x="rows * n", centre="rows", y="rows * n")


def test_a_radius_that_grows_with_the_length_gets_no_limit():
    found = infer("float* x, int n, int r", "for (int j = 0; j < n - r; ++j) x[j] = x[j + r] + x[n - 2 * r];", "1", "1")
    check(found, x="n")


@pytest.mark.parametrize(("seen", "limit"), [({}, 256), ({"n": 5000}, 5000)])
def test_a_limit_never_excludes_the_programs_own_shape(seen, limit):
    check(infer("float* x, int n", FLAT + "if (i < n) x[i] = 0;", "1", seen=seen), (f"n <= {limit}",), x="n")


def test_a_flat_grid_without_a_bounds_check():
    seen = {"a": 8, "b": 1024, "c": 768}
    found = infer("float* x, int a, int b, int c", FLAT + "x[i] = 0;", "(a * b * c + 255) / 256", seen=seen)
    check(found, ("a * b * c % 256 == 0",), x="a * b * c")


def test_a_stencil_gets_its_whole_image():
    body = PLANE + "if (i > 0 && j > 0 && i < w - 1 && j < h - 1) b[j * w + i] = a[(j + 1) * w + i] + a[j * w + i - 1];"
    check(infer("float* a, float* b, int h, int w", body, "(w + 7) / 8;(h + 7) / 8", "8;8"), a="h * w", b="h * w")


def test_both_sides_of_a_branch_on_data():
    body = FLAT + "if (i < n) { if (x[i] > 0) p[i] = 1; else q[2 * i + 1] = 1; }"
    check(infer("float* x, float* p, float* q, int n", body), x="n", p="n", q="n * 2")


def test_addresses_through_calls_shared_memory_and_shuffles():
    helper = "__device__ __noinline__ void put(float* to, int at) { to[at] = 1; }"
    body = """__shared__ int row; if (threadIdx.x == 7) row = blockIdx.x; __syncthreads();
        for (int i = __shfl_xor_sync(~0u, threadIdx.x, 1); i < (n + 31) / 32 * 32; i += 32)
            if (i < n) put(x, row * n + i);"""
    check(infer("float* x, int m, int n", body, "m", "32", before=helper), x="m * n")


@pytest.mark.parametrize(
    ("extra", "statement", "table", "high", "new"),
    [
        (", int d", "y[i] = t[ids[i] * d + d - 1]", "d * ids_limit", "ids_limit", ("ids_limit",)),
        (", int v", "y[i] = t[i * v + ids[i]]", "n * v", "v", ()),
        (", int v", "y[i] = ids[i] < v ? t[ids[i]] : 0", "v", "v", ()),
        (", int v", "for (int j = 0; j < v; ++j) y[i] += t[i * v + j] - t[i * v + ids[i]]", "n * v", "v", ()),
        ("", "y[i] = t[999] + t[ids[i]]", "1000", "256", ()),
        (", int v", "y[i] = t[ids[i]]", "v", "v", ()),
        ("", "{ __shared__ float s[64]; s[i % 64] = t[i]; __syncthreads(); y[i] = s[ids[i]]; }", "n", "64", ()),
    ],
)
def test_indices_get_a_valid_range(extra, statement, table, high, new):
    found = infer("int* ids, float* t, float* y, int n" + extra, f"{FLAT} if (i < n) {statement};")
    check(found, ids="n", t=table, y="n")
    assert (found.buffers["ids"].values.high, found.dimensions) == (high, new)


def test_values_that_are_only_compared_are_not_indices():
    body = """__shared__ int s[256]; s[threadIdx.x] = x[blockIdx.x * 256 + threadIdx.x]; __syncthreads();
        x[blockIdx.x * 256 + threadIdx.x] = s[s[0] < s[1] ? threadIdx.x : 255 - threadIdx.x];"""
    found = infer("int* x, int n", body, "n")
    check(found, x="n * 256")
    assert found.buffers["x"].values is None


def test_waiting_at_a_barrier_object_ends():
    wait = """asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra AGAIN; }"
        :: "r"((int)__cvta_generic_to_shared(&b)));"""
    body = f"__shared__ long long b; for (int j = 0; j < n; ++j) {{ {wait} x[j] = 0; }}"
    check(infer("float* x, int n", body, "1"), x="n")


def test_a_dimension_is_not_pinned_to_ease_a_fit():
    body = FLAT + "if (i < n / heads * heads) x[i] = 0;"
    found = infer("float* x, int n, int heads", body, seen={"n": 768, "heads": 12})
    check(found, ("n - heads >= 0",), x="heads * (n / heads)")


def test_a_pinned_dimension_is_named():
    found = infer("float* x, int n, int m", FLAT + "if (i < n) x[i + m * m * m] = 0;", seen={"n": 768, "m": 3})
    check(found, ("m == 3",), x="n + 27")
    assert found.pinned == ("m",)


@pytest.mark.parametrize(
    ("statement", "assuming", "x", "y"),
    [
        ("if (i < n / 2) y[i] = x[2 * i] + x[2 * i + 1]", (), "n", "n // 2"),
        ("if (i < (n + 1) / 2) y[i] = x[2 * i]", (), "n", "(n + 1) // 2"),
        ("if (i < (n + 1) / 3) y[i] = x[3 * i] + x[3 * i + 1]", (), "n", "(n + 1) // 3"),
        ("if (i < n / 4 * 4) atomicAdd(y, x[i])", ("n % 4 == 0",), "n", "1"),
        ("if (i < (n + 3) / 4 * 4) y[blockIdx.x] = x[i]", ("n % 4 == 0",), "n", "(n + 255) // 256"),
    ],
)
def test_divisibility_is_assumed_only_where_the_kernel_needs_it(statement, assuming, x, y):
    check(infer("float* x, float* y, int n", f"{FLAT} {statement};"), assuming, x=x, y=y)


def test_a_window_with_padding_stride_and_dilation():
    positions = "(n + 2 * p - d * (k - 1) - 1) / s + 1"
    body = f"""{FLAT} int m = {positions}; if (i >= m) return; float sum = 0;
        for (int j = 0; j < k; ++j) {{
            int at = i * s - p + j * d;
            if (at >= 0 && at < n) sum += w[j] * x[blockIdx.y * n + at];
        }}
        y[blockIdx.y * m + i] = sum;"""
    found = infer("float* x, float* w, float* y, int c, int n, int k, int s, int p, int d", body, "n / 256 + 2;c")
    check(found, ("n + 2 * p - d * (k - 1) - 1 >= 0",), x="c * n", w="k", y=f"c * ({positions})")


def test_reads_that_a_hash_and_a_threshold_decide():
    body = FLAT + "if (i < n) y[i] = (i + seed) * 2654435761u / 4294967296.f < p * 0.4f ? 0 : x[i];"
    check(infer("float* x, float* y, float p, int seed, int n", body), x="n", y="n")


def test_an_index_that_wraps_around_reaches_the_end():
    check(
        infer("int* p, float* x, float* y, int n", FLAT + "if (i < n) y[i] = x[(n + p[i] - 1) % n];"),
        p="n",
        x="n",
        y="n",
    )


def test_lengths_that_a_dimension_clamps():
    body = FLAT + "if (i < n) for (int j = 0; j < min(len[i], t); ++j) x[i * t + j] = 0;"
    found = infer("float* x, int* len, int n, int t", body)
    check(found, x="n * t", len="n")
    assert found.buffers["len"].values.high == "t + t // 4 + 2"


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("for (int j = p[i]; j < p[j]; ++j) y[i] += x[j]", "the values in `p` decide how long a loop runs"),
        ("y[(int)x[i]] = 1", "floating-point values in `x`"),
        ("y[atomicAdd(p, 1)] = 1", "only known as it runs"),
        ("y[x[i] > 3 ? 2 * i : 0] = 1", "only known as it runs"),
        ("if (p[i] == 77) y[i] = 1", "only some contents of its inputs make it touch `y`"),
        ("((float**)p)[i][0] = 1", "follows pointers"),
        ("y[i - 1] = 1", "4 bytes before `y`"),
        ("for (;;) atomicAdd(y, 1)", "too long"),
    ],
)
def test_no_fit_has_a_reason(statement, reason):
    assert reason in infer("int* p, float* x, float* y, int n", f"{FLAT} if (i < n) {statement};").reason


def test_the_search_for_a_step_ends_once_an_extent_grows_as_a_cube():
    text = f"__global__ void k(float* x, int n) {{ {FLAT} if (i < n) x[(size_t)i * n * n] = 0; }}"
    sizes = set()

    def launch_at(shape):
        sizes.add(shape["n"])
        return launch_of(text, COVER, "256", shape)

    prober = Prober(compiled(text), launch_at, ("n",), frozenset())
    assert scan(prober, {"n": 17}, "n", ()) is None
    assert len(sizes) < 20
