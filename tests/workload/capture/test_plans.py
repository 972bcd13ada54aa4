"""What a capture makes of a kernel's plan, and what the gate then catches."""

import os
import time
from types import SimpleNamespace

import numpy as np
import pytest

from kopt_daemon.core.errors import InputError
from kopt_daemon.targets.cuda.shape_search import ShapeSearch
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.capture.store import forget_captures
from tests.workload.capture.made import capture, compare, prepare

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]

GATHER = """
__global__ void gather(const float* table, const int* ids, float* out, float gain, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = gain * table[ids[i]];
}
void launch(const float* table, const int* ids, float* out, float gain, int n, int threads) {
    gather<<<(n + threads - 1) / threads, threads>>>(table, ids, out, gain, n);
}
"""
SPMV = """
__global__ void spmv(const int* starts, const int* columns, const float* values, const float* x, float* y, int rows) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    float sum = 0;
    for (int k = starts[row]; k < starts[row + 1]; ++k) sum += values[k] * x[columns[k]];
    y[row] = sum;
}
void launch(const int* starts, const int* columns, const float* values, const float* x, float* y, int rows) {
    spmv<<<(rows + 63) / 64, 64>>>(starts, columns, values, x, y, rows);
}
"""
UNSEEN = """
#define LANES 64
__constant__ float taps[3];
__global__ void blur(const float* x, float* y, int n) {
    int i = blockIdx.x * LANES + threadIdx.x;
    if (i + 2 < n) y[i] = taps[0] * x[i] + taps[1] * x[i + 1] + taps[2] * x[i + 2];
}
void launch(void** arguments, int n) { cudaLaunchKernel((void*)blur, (n + LANES - 1) / LANES, LANES, arguments); }
"""
IDS = np.arange(1000, dtype="i4") * 7 % 301


def floats(count):
    return np.ones(count, "f4")


def capture_gather(folder, symbol="_Z6gatherPKfPKiPffi", **options):
    return capture(folder, symbol, 11, 96, [floats(400), IDS, floats(1000), 2.5, 1000], **options)


def capture_spmv(folder, **options):
    starts = np.concatenate([[0], np.arange(200) % 5]).cumsum().astype("i4")
    columns = (np.arange(starts[-1]) * 13 % 200).astype("i4")
    arguments = [starts, columns, floats(len(columns)), floats(200), floats(200), 200]
    return capture(folder, "_Z4spmvPKiS0_PKfS2_Pfi", 4, 64, arguments, **options)


def timed_launch(prepared):
    assert prepared.builds, prepared.reason
    return bind(prepared.builds[0], prepared.builds[0].plan.shapes[0].shape)


async def test_a_followed_launch_keeps_its_dimensions_and_takes_the_captured_values(executor, write, tmp_path):
    path = write(GATHER)
    assert (await prepare(executor, path)).builds[0].plan.origin == "inferred"
    capture_gather(tmp_path)
    prepared = await prepare(executor, path)
    launch, [build] = timed_launch(prepared), prepared.builds
    assert (build.plan.origin, build.plan.fixed_geometry) == ("capture", None)
    assert launch.shape == {"n": 1000, "ids_limit": 295}
    assert (launch.geometry.block[0], launch.arguments[3].value) == (96, 2.5)
    assert [each.name for each in launch.buffers if each.given] == ["ids"]
    assert not any(each.given for each in bind(build, {"n": 64, "ids_limit": 9}).buffers)
    assert not (await compare(executor, prepared, ("(n + threads - 1) / threads", "n / threads + 1"))).rejected
    # Only the captured indices have 294 at position 42.
    outcome = await compare(
        executor, prepared, ("if (i < n)", "if (i < n && !(n == 1000 && ids[i] == 294 && i == 42))")
    )
    assert outcome.verdict == "wrong"
    assert "n=1000,ids_limit=295" in outcome.reason


async def test_the_capture_still_serves_after_the_launch_is_edited(executor, write, tmp_path):
    capture_gather(tmp_path)
    path = write(GATHER.replace("(n + threads - 1) / threads, threads", "(n + 511) / 512, 512"))
    os.utime(path, (time.time() + 5,) * 2)
    launch = timed_launch(await prepare(executor, path))
    assert (launch.shape["n"], launch.geometry.block[0]) == (1000, 512)


async def test_annotations_come_first_and_forgetting_restores_inference(executor, write, tmp_path):
    capture_gather(tmp_path)
    annotated = write("// kopt: arg gain = 3" + GATHER, "annotated.cu")
    assert (await prepare(executor, annotated)).builds[0].plan.origin == "annotation"
    assert (await prepare(executor, write(GATHER))).builds[0].plan.origin == "capture"
    assert forget_captures(tmp_path) == 1
    assert (await prepare(executor, write(GATHER))).builds[0].plan.origin == "inferred"


@pytest.mark.parametrize(
    ("symbol", "folder"),
    [("_Z6gatherPKdPKiPdfi", "."), ("_ZN5other6gatherEPKfPKiPffi", "."), ("_Z6gatherPKfPKiPffi", "../elsewhere")],
    ids=["other types", "other namespace", "other project"],
)
async def test_another_kernel_of_the_name_does_not_match(executor, write, tmp_path, symbol, folder):
    capture_gather((tmp_path / folder).resolve(), symbol)
    assert (await prepare(executor, write(GATHER))).builds[0].plan.origin == "inferred"


@pytest.mark.parametrize("pool", [0, 1 << 16], ids=["own allocations", "one pool"])
async def test_structured_indices_run_at_the_captured_shape_and_around_it(executor, write, tmp_path, pool):
    path = write(SPMV)
    assert (await prepare(executor, path)).builds[0].plan.origin == "inferred"
    capture_spmv(tmp_path, pool=pool)
    prepared = await prepare(executor, path)
    assert timed_launch(prepared).buffers[1].size == (2048 if pool else 1600)
    outcome = await compare(executor, prepared, ("y[row] = sum", "*(y + row) = sum"))
    assert not outcome.rejected, outcome.reason
    assert min(each["rows"] for each in outcome.verified_shapes) == 1
    assert max(each["rows"] for each in outcome.verified_shapes) > 4000 or pool  # What follows them there is no index.
    outcome = await compare(executor, prepared, ("(rows + 63) / 64, 64", "(rows + 127) / 128, 128"))
    assert outcome.verdict == "unverified" if pool else not outcome.rejected
    # These are right at the captured shape, and not at every other.
    assert (await compare(executor, prepared, ("(rows + 63) / 64", "4"))).verdict == ("unverified" if pool else "wrong")
    for edit in [("row >= rows", "row >= 200"), ("(rows + 63) / 64", "rows / 64 + rows / 200")]:
        assert (await compare(executor, prepared, edit)).verdict == "wrong", edit
    # Every captured float is 1, so only fresh ones show this.
    assert (await compare(executor, prepared, ("x[columns[k]]", "x[row]"))).verdict == "wrong"


@pytest.mark.parametrize(
    ("options", "phrase"),
    [({"saved": 0}, "--max-buffer"), ({"saved": 0, "in_graph": True}, "CUDA graph"), ({"needs": "cluster"}, "cluster")],
)
async def test_a_capture_that_cannot_be_replayed_says_why(executor, write, tmp_path, options, phrase):
    path = write(SPMV)
    capture_spmv(tmp_path, **options)
    assert phrase in (await prepare(executor, path)).findings[0].message


async def test_lost_contents_are_reported(executor, write, tmp_path):
    path = write(SPMV)
    (capture_spmv(tmp_path) / "1.bin").write_bytes(b"short")
    with pytest.raises(InputError, match="Capture again"):
        await compare(executor, await prepare(executor, path), ("sum = 0", "sum = 0.0f"))


async def test_an_unseen_launch_is_held_fixed_and_its_float_constants_vary(executor, write, tmp_path):
    path, x = write(UNSEEN), floats(500)
    taps = {"taps": np.array([1, 2, 1], "f4")}
    capture(tmp_path, "_Z4blurPKfPfi", 8, 64, [x, floats(500), 500], pool=1 << 16, variables=taps)
    prepared = await prepare(executor, path)
    assert prepared.builds[0].plan.fixed_geometry
    assert [each.count for each in timed_launch(prepared).buffers] == [500, 498, 3]
    assert not (await compare(executor, prepared, ("i + 2 < n", "i < n - 2"))).rejected
    assert (await compare(executor, prepared, ("taps[2]", "taps[0]"))).verdict == "wrong"
    assert (await compare(executor, prepared, ("LANES 64", "LANES 128"))).verdict == "invalid"
    # The program need not pass 500 on another run.
    assert (await compare(executor, prepared, ("i + 2 < n", "i < 498"))).verdict == "wrong"


async def test_a_pointer_passed_twice_is_one_buffer(executor, write, tmp_path):
    path, x = write(GATHER.replace("table[ids[i]]", "table[i] + ids[i]")), floats(1000)
    capture(tmp_path, "_Z6gatherPKfPKiPffi", 11, 96, [x, IDS, x, 2.5, 1000])
    arguments = timed_launch(await prepare(executor, path)).arguments
    assert arguments[0] == arguments[2]


SEARCH = """
__global__ void find(const float* sorted, const float* keys, int* places, int size, int count, int round) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    int low = 0, high = size;
    while (high - low > 1) (keys[i] < sorted[(low + high) / 2] ? high : low) = (low + high) / 2;
    places[i] = low + round;
}
void launch(const float* __restrict__ sorted, const float* keys, int* places, int size, int bits) {
    size_t items[1], threads[] = {64};
    items[0] = 1 << bits;
    for (int round = 0; round < 100; ++round)
        find<<<(items[0] + threads[0] - 1) / threads[0], threads[0]>>>(sorted, keys, places, size, 1 << bits, round);
}
"""


@pytest.mark.parametrize("round", [0, 57], ids=["first turn", "later turn"])
async def test_a_launch_is_free_where_only_the_run_shows_its_extents(executor, write, tmp_path, round):
    path, arguments = write(SEARCH), [floats(300), floats(512), np.zeros(512, "i4"), 300, 512, round]
    capture(tmp_path, "_Z4findPKfS0_Piiii", 8, 64, arguments)
    prepared = await prepare(executor, path)
    assert [each.value for each in timed_launch(prepared).arguments[3:]] == [300, 512, round]
    assert prepared.builds[0].plan.fixed_geometry is None
    grid = "(items[0] + threads[0] - 1) / threads[0]"
    outcome = await compare(executor, prepared, (grid, "items[0] / threads[0] + 1"))
    assert not outcome.rejected, outcome.reason
    for edit in [(grid, "items[0] / threads[0]"), ("high = size", "high = 300"), ("+ round", f"+ {round}")]:
        assert (await compare(executor, prepared, edit)).verdict == "wrong", edit


async def test_the_programs_heavy_launches_are_timed_by_their_share(executor, write, tmp_path):
    path = write(GATHER.replace("table[ids[i]]", "table[i]"))

    def launch(n, nanoseconds):
        return (-(-n // 96), 96, [floats(n), None, floats(n), 2.5, n], {"nanoseconds": nanoseconds})

    grid, block, arguments, fields = launch(1000, 600)
    others = [launch(300, 200), launch(7, 1)]
    capture(tmp_path, "_Z6gatherPKfPKiPffi", grid, block, arguments, others=others, **fields)
    shapes = (await prepare(executor, path)).builds[0].plan.shapes
    assert [(each.shape, each.weight) for each in shapes] == [({"n": 1000}, 0.75), ({"n": 300}, 0.25)]


async def test_each_recorded_launch_from_an_unseen_site_is_verified(executor, write, tmp_path):
    path, taps = write(UNSEEN), {"taps": np.array([1, 2, 1], "f4")}
    others = [(47, 64, [floats(3000), floats(3000), 3000], {})]
    capture(tmp_path, "_Z4blurPKfPfi", 8, 64, [floats(500), floats(500), 500], variables=taps, others=others)
    prepared = await prepare(executor, path)
    assert (await compare(executor, prepared, ("= blockIdx.x *", "= blockIdx.x % 32 *"))).verdict == "wrong"


UNIT = """
__global__ void follow(const float* x, float* y, int n, int step) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    y[i] = x[i] * 2.0f + step;
    if (x[i] * x[i] != 49.0f) __trap();
}
void launch(const float* x, float* y, int n) {
    for (int step = 0; step < 100; ++step) follow<<<(n + 63) / 64, 64>>>(x, y, n, step + n);
}
"""


async def test_a_capture_serves_where_the_inferred_inputs_of_its_launch_fail(executor, write, tmp_path):
    arrays = [np.full(500, 7, np.float32), np.zeros(500, np.float32)]
    capture(tmp_path, "_Z6followPKfPfii", 8, 64, [*arrays, 500, 537])
    prepared = await prepare(executor, write(UNIT))
    right = await compare(executor, prepared, ("x[i] * 2.0f", "(x[i] + x[i])"))
    assert not right.rejected, right.reason
    assert ("other shapes", "not run") in [(each.name, each.status) for each in right.checks]
    assert (await compare(executor, prepared, ("2.0f", "3.0f"))).verdict == "wrong"
    moved = await compare(executor, prepared, ("(n + 63) / 64, 64", "(n + 127) / 128, 128"))
    assert moved.verdict == "unverified"
    assert "only at the captured shape" in moved.reason


async def test_an_original_is_given_up_by_its_time_in_the_program(executor, write, tmp_path):
    arrays = [np.ones(64, np.float32), np.zeros(500, np.int32), np.zeros(500, np.float32)]
    capture(tmp_path, "_Z6gatherPKfPKiPffi", 4, 128, [*arrays, 2.0, 500], count=10, nanoseconds=100_000_000)
    build = (await prepare(executor, write(GATHER))).builds[0]
    search = ShapeSearch(SimpleNamespace(info=SimpleNamespace(facts=executor.facts)), build)
    search.on_gpu, own = True, build.plan.shapes[0].shape
    assert search.patience(bind(build, own), 60) == pytest.approx(3 + 200 * 0.01, abs=0.01)
    assert search.patience(bind(build, own | {"n": 9000}), 60) == 60


ACCEPTED = """
__global__ void walk(const float* a, const float* b, float* stats, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    stats[i] += a[i];
    if (a[i] > b[i]) stats[n + i] += 1.0f;
}
void launch(const float* a, const float* b, float* stats, int n) { walk<<<(n + 63) / 64, 64>>>(a, b, stats, n); }
"""
BINNED = """
__global__ void count(const int* ids, float* out, int n, int bins) {
    extern __shared__ float own[];
    __shared__ int staged[64];
    int i = blockIdx.x * 64 + threadIdx.x;
    for (int b = threadIdx.x; b < bins; b += 64) own[b] = 0;
    if (i < n) staged[threadIdx.x] = ids[i];
    __syncthreads();
    if (i < n) atomicAdd(&own[staged[threadIdx.x]], 1.0f);
    __syncthreads();
    for (int b = threadIdx.x; b < bins; b += 64) atomicAdd(&out[b], own[b]);
}
void first(const int* ids, float* out, int n, int bins) { count<<<(n + 63) / 64, 64, 4 * bins>>>(ids, out, n, bins); }
void second(const int* ids, float* out, int n, int bins) { count<<<n / 64 + 2, 64, 4 * bins>>>(ids, out, n, bins); }
"""


async def test_a_branch_that_no_trace_takes_gets_the_programs_allocation(executor, write, tmp_path):
    arrays = [np.ones(500, np.float32), np.zeros(500, np.float32), np.zeros(1000, np.float32)]
    capture(tmp_path, "_Z4walkPKfS0_Pfi", 8, 64, [*arrays, 500])
    build = (await prepare(executor, write(ACCEPTED))).builds[0]
    assert [each.count for each in bind(build, {"n": 500}).buffers] == [500, 500, 1000]


async def test_the_bound_that_captured_indices_show_holds_for_the_kernels_other_launches(executor, write, tmp_path):
    arrays = [np.arange(500, dtype=np.int32) % 24, np.zeros(24, np.float32)]
    capture(tmp_path, "_Z5countPKiPfii", 8, 64, [*arrays, 500, 24], shared_bytes=96)
    builds = (await prepare(executor, write(BINNED))).builds
    assert [(each.plan.origin, each.plan.buffers[0].values.high) for each in builds] == [
        ("capture", "bins"),
        ("inferred", "bins"),
    ]
