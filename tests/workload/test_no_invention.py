"""What the host code does not show is refused or varied, and never made up."""

import pytest

from kopt_daemon.core.errors import InputError
from kopt_daemon.workload.binding import bind, bind_plan
from tests.targets.cuda.test_shapes import gate, kernel
from tests.workload.planned import FILL, built, prepared

LAUNCH = "// kopt: launch <<<4, 64>>>"
CLUSTER = """
void run(float* x, int n) {
    cudaLaunchConfig_t config = {4, 64};
    cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
    config.attrs = &attribute, config.numAttrs = 1;
    cudaLaunchKernelEx(&config, fill, x, n);
}"""


def launched(top, before, configuration, parameters=""):
    return f"{FILL}{top}\nvoid run(float* x, int n{parameters}) {{ {before} fill<<<{configuration}>>>(x, n); }}"


@pytest.mark.parametrize(
    ("top", "before", "grid"),
    [
        ("dim3 grid_for(size_t);", "int total = 2 * n;", "grid_for(total)"),
        ("int blocks_for(void*, int);", "", "blocks_for(x, n)"),
        ("dim3 usual();", "", "usual()"),
        ("struct Plan { dim3 blocks; }; extern Plan plan;", "", "plan.blocks"),
        ("void cover(int, dim3&);", "dim3 grid; cover(n, grid);", "grid"),
        ("void cover(int, int&);", "int count = 1; cover(n, count);", "count"),
        ("void cover(int, int*);", "int count; cover(n, &count);", "count"),
        ("", "dim3 grid; from_a_missing_header(grid, n);", "grid"),
    ],
)
def test_a_grid_that_the_file_does_not_show_is_refused(top, before, grid):
    assert "whose value its file does not show" in prepared(launched(top, before, f"{grid}, 64")).reason


def test_a_launch_in_a_loop_is_not_made_where_the_loop_makes_no_turn():
    plan = built(launched("", "for (int turn = 1; turn <= n / 16; ++turn)", "turn, 64")).plan
    with pytest.raises(InputError, match="runs only where"):
        bind_plan(plan, {"n": 15})


def test_a_count_that_only_a_run_shows_is_a_dimension_if_the_kernel_is_told_it():
    before = "float* end = thrust::unique(thrust::device, x, x + n); int kept = end - x;"
    text = launched("", before, "(kept + 63) / 64, 64").replace("(x, n); }", "(x, kept); }")
    assert built(text).plan.dimensions == ("n",)


@pytest.mark.parametrize(
    ("top", "before", "parameters"),
    [
        ("", "int least, threads; cudaOccupancyMaxPotentialBlockSize(&least, &threads, fill);", ""),
        ("", "int threads = 256; if (argc > 1) threads = atoi(argv[1]);", ", int argc, char** argv"),
        ("int threads = 256; void tune(int t) { threads = t; }", "", ""),
        ("", "int threads = wide ? 256 : 64;", ", bool wide"),
    ],
    ids=["occupancy", "default", "global", "flag"],
)
@gate
async def test_a_value_that_kopt_chose_is_not_the_only_one_verified(compare, top, before, parameters):
    text = launched(top, before, "4, threads", parameters)
    assert (await compare(text, ("blockIdx.x * blockDim.x", "blockIdx.x * 256"))).verdict == "wrong"


def test_a_launch_whose_cluster_would_be_lost_is_refused():
    assert "runs in clusters" in prepared(LAUNCH + FILL + CLUSTER).reason


def test_a_kernel_that_needs_a_cluster_must_declare_its_size():
    text = LAUNCH + FILL.replace("for (", 'asm volatile("barrier.cluster.arrive; barrier.cluster.wait;"); for (')
    assert "runs in clusters" in prepared(text).reason
    assert built(text.replace("void fill", "void __cluster_dims__(2, 1, 1) fill") + CLUSTER)


@gate
@pytest.mark.parametrize(
    ("top", "grid", "message"),
    [
        ("// kopt: assume a * b <= a", "(a * b + 63) / 64", "no shape with `b` above 1"),
        ("// kopt: arg y[a * b]", "1", "touches only the start of each buffer"),
    ],
)
async def test_degenerate_cases_give_no_verdict(compare, top, grid, message):
    text = kernel("float* y, int a, int b", "if (i < a * b) y[i] = i;", grid, top)
    with pytest.raises(InputError, match=message):
        await compare(text, ("= i;", "= 1 * i;"))


def test_a_float_that_sets_a_size_is_not_taken_to_be_one():
    text = launched("", "int count = n * zoom;", "(count + 63) / 64, 64", ", float zoom")
    assert "`zoom`, whose value its file does not show" in prepared(text).reason


def test_a_counter_in_shared_memory_sets_no_cap():
    body = """__shared__ float kept[64]; __shared__ int count; if (!threadIdx.x) count = 0; __syncthreads();
    if (i < n && x[i] > 0) kept[atomicAdd(&count, 1)] = x[i];
    __syncthreads(); if (i < n) y[i] = count ? kept[0] : 0;"""
    assert built(kernel("const float* x, float* y, int n", body, "(n + 63) / 64")).plan.assumptions == ()


FILTERED = """
__global__ void bump(const int* rows, float* x) { x[blockIdx.x * 32 + threadIdx.x] += rows[blockIdx.x]; }
void run(const bool* keep, int* rows, float* x) {
    int kept = 0;
    for (int i = 0; i < 500; ++i) if (keep[i]) rows[kept++] = i;
    bump<<<kept, 32>>>(rows, x);
}"""


def test_what_a_filter_keeps_is_a_size_up_to_the_loops_length():
    build = built(FILTERED)
    assert bind(build, {"kept": 500}).geometry.grid[0] == 500
    with pytest.raises(InputError):
        bind(build, {"kept": 501})


def test_a_step_inside_an_expression_counts():
    run = "void run(float* x, int* log, int n) { int a = 3; log[a++] = 0; int b = ++a; fill<<<a, 32 * b>>>(x, n); }"
    geometry = bind(built(FILL + run), {"n": 9}).geometry
    assert (geometry.grid[0], geometry.block[0]) == (5, 160)
