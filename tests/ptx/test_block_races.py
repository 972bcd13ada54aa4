import pytest

from kopt_daemon.core.build import Program
from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import Allocation, Launch, LaunchConfig, Pointer
from kopt_daemon.ptx.block_races import block_race, overwrite_race
from kopt_daemon.toolchain.nvrtc import compile_program

NAMES = ("x", "y", "done")
SUM = "atomicAdd(y, x[i]);"
COPY = "y[i] = x[i];"
LAST_BLOCK = """__shared__ bool last;
    if (!threadIdx.x) { y[1 + blockIdx.x] = x[i]; __threadfence(); last = atomicAdd(done, 1) == gridDim.x - 1; }
    __syncthreads();
    if (last && threadIdx.x < gridDim.x) atomicAdd(y, y[1 + threadIdx.x]);"""

LAUNCH = Launch(
    shape={},
    geometry=LaunchConfig(grid=(9, 1, 1), block=(64, 1, 1)),
    arguments=tuple(Pointer(buffer=name) for name in NAMES),
    buffers=tuple(Allocation(name=name, element=Element.I32, count=576, alignment=4) for name in NAMES),
)


def binary(body):
    text = f"__global__ void k(const int* x, int* y, int* done) {{ int i = blockIdx.x * 64 + threadIdx.x; {body} }}"
    return compile_program(Program(text=text, names=("k",)), "sm_90")


@pytest.mark.parametrize(
    ("original", "candidate", "words"),
    [
        (SUM, "if (!i) *y = 0; __syncthreads();" + SUM, "another updates it atomically"),
        (SUM, "if (!threadIdx.x) *y += x[i];", "another loads it"),
        (COPY, "y[i] = x[i] + (blockIdx.x ? y[blockIdx.x * 64 - 1] : 0);", "another loads it"),
        (LAST_BLOCK, LAST_BLOCK.replace("__threadfence();", ""), "no __threadfence()"),
        (LAST_BLOCK, LAST_BLOCK.replace("x[i]", "x[i] + 0"), None),
        (LAST_BLOCK, SUM, None),
        (COPY, COPY + "__syncthreads(); y[i] += y[i ^ 1] * 2;", None),
        (COPY, "if (!threadIdx.x) y[blockIdx.x] = 0; __syncthreads(); atomicAdd(y + blockIdx.x, x[i]);", None),
        ("atomicMax(y, x[i]);", "if (x[i] > *y) atomicMax(y, x[i]);", None),
        ("if (x[i]) *y = 1;", "if (x[i] && !*y) *y = 1;", None),
    ],
    ids=["zeroing", "lost update", "carry", "no fence", "fence", "no hand-over", "own", "own sum", "peek", "flag"],
)
def test_only_new_races_between_blocks_are_found(original, candidate, words):
    found = block_race(binary(original), LAUNCH, binary(candidate), LAUNCH)
    assert (words in found) if words else found is None


PIVOT = "int p = y[blockIdx.x * 64]; __syncthreads(); y[i] -= p;"
STAGED = "y[i] = x[i]; __syncthreads(); done[i] = y[i ^ 32];"
LABEL = "if (!threadIdx.x) done[blockIdx.x] = y[i + x[blockIdx.x]]; __syncthreads(); y[i] *= 3;"
OWN = "y[i] += 1;"


@pytest.mark.parametrize(
    ("original", "candidate", "races"),
    [
        (PIVOT, PIVOT.replace("__syncthreads();", ""), True),
        (STAGED, STAGED.replace("__syncthreads();", "__syncwarp();"), True),
        (PIVOT, PIVOT.replace("blockIdx.x * 64", "blockIdx.x / 2 * 128"), True),
        (LABEL, LABEL.replace("__syncthreads();", ""), True),
        (OWN, PIVOT, False),
        (STAGED, STAGED.replace("__syncthreads();", "__syncwarp();").replace("32", "16"), False),
        (OWN, "int v = y[min(i, 499)]; if (i < 500) y[i] = v + y[min(i + 576, 499)] * x[0];", False),
        (PIVOT.replace("__syncthreads();", ""), PIVOT.replace("__syncthreads();", ""), False),
    ],
    ids=["pivot", "other warp", "other block", "label", "barrier", "own warp", "clamped", "the original's too"],
)
def test_only_new_loads_of_what_others_overwrite_are_found(original, candidate, races):
    assert bool(overwrite_race(binary(original), LAUNCH, binary(candidate), LAUNCH)) == races


@pytest.mark.parametrize("has_barrier", [False, True])
def test_a_label_is_also_tried_within_its_guard(has_barrier):
    code = "int t = x[blockIdx.x]; if (t >= 64) return; " + LABEL.replace("x[blockIdx.x]", "t")
    labels = LAUNCH.buffers[0].model_copy(update={"values": (0, 256)})
    launch = LAUNCH.model_copy(update={"buffers": (labels, *LAUNCH.buffers[1:])})
    candidate = code if has_barrier else code.replace("__syncthreads();", "")
    assert bool(overwrite_race(binary(code), launch, binary(candidate), launch)) != has_barrier
