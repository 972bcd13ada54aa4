"""Launches that are calls of the runtime, cooperative or in clusters."""

import pytest

from benchmarks.harness import judge, prepare
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.launch import LaunchAttributes
from kopt_daemon.core.outcome import GateOptions
from kopt_daemon.workload.binding import bind
from tests.workload.planned import FILL, built, prepared

LISTED = "int blocks = (n + 63) / 64; void* args[] = {(void*)&x, &n};"
CONFIGURED = """
    constexpr int kPair = 2;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3((n + 127) / 128 * kPair);
    config.blockDim = 64;
    cudaLaunchAttribute attributes[1];
    attributes[0].id = cudaLaunchAttributeClusterDimension;
    attributes[0].val.clusterDim.x = kPair;
    attributes[0].val.clusterDim.y = 1;
    attributes[0].val.clusterDim.z = 1;
    config.attrs = attributes;
    config.numAttrs = 1;
    cudaLaunchKernelEx(&config, fill, x, n);"""
COOPERATIVE = LaunchAttributes(cooperative=True)


def host(code):
    return f"#define CHECK(call) if (call) abort()\nvoid run(float* x, int n) {{ {code} }}"


@pytest.mark.parametrize(
    ("code", "attributes"),
    [
        (f"{LISTED} cudaLaunchKernel((const void*)fill, dim3(blocks), dim3(64), args, 0, 0);", LaunchAttributes()),
        (f"{LISTED} CHECK(cudaLaunchCooperativeKernel((void*)fill, blocks, 64, args));", COOPERATIVE),
        (CONFIGURED, LaunchAttributes(cluster=(2, 1, 1))),
    ],
)
def test_a_call_of_the_runtime_is_planned(code, attributes):
    geometry = bind(built(FILL + host(code)), {"n": 1024}).geometry
    assert (geometry.grid, geometry.block, geometry.attributes) == ((16, 1, 1), (64, 1, 1), attributes)


def test_attributes_may_follow_the_shape():
    build = built(FILL + host(CONFIGURED.replace("x = kPair;", "x = n > 9 ? 2 : 1;")))
    assert [bind(build, {"n": n}).geometry.attributes.cluster for n in (9, 10)] == [(1, 1, 1), (2, 1, 1)]


def test_a_configuration_that_an_unknown_function_changes_is_not_guessed():
    text = host(CONFIGURED.replace("config.numAttrs = 1;", "config.numAttrs = 1; adjust(&config);"))
    assert "kopt capture" in prepared(f"void adjust(void*);{FILL}{text}").reason


def test_an_annotated_launch_stays_cooperative():
    text = "// kopt: launch <<<4, 64>>>" + FILL + "void run(void** a) { cudaLaunchCooperativeKernel(fill, 4, 64, a); }"
    assert built(text).plan.launcher.attributes == COOPERATIVE


SWAP = (
    """#include <cooperative_groups.h>
namespace cg = cooperative_groups;
__global__ void fill(const float* x, float* y, int n) {
    __shared__ float tile[64];
    int i = blockIdx.x * 64 + threadIdx.x;
    tile[threadIdx.x] = i < n ? x[i] : 0;
    cg::cluster_group cluster = cg::this_cluster();
    cluster.sync();
    float other = cluster.map_shared_rank(tile, cluster.block_rank() ^ 1)[threadIdx.x];
    cluster.sync();
    if (i < n) y[i] = other * 2;
}
void run(const float* x, float* y, int n) {"""
    + CONFIGURED.replace("x, n", "x, y, n")
    + "}"
)
REVERSE = """#include <cooperative_groups.h>
__global__ void reverse(const float* x, float* y, float* z, int n) {
    for (int i = blockIdx.x * 64 + threadIdx.x; i < n; i += gridDim.x * 64) y[i] = x[i] * 2;
    cooperative_groups::this_grid().sync();
    for (int i = blockIdx.x * 64 + threadIdx.x; i < n; i += gridDim.x * 64) z[i] = y[n - 1 - i];
}
void run(const float* x, float* y, float* z, int n) {
    void* args[] = {&x, &y, &z, &n};
    cudaLaunchCooperativeKernel((void*)reverse, 32, 64, args);
}"""


@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("text", [SWAP, REVERSE], ids=["cluster", "cooperative"])
async def test_such_an_original_is_verified_on_a_gpu_only(executor, tmp_path, request, text):
    (tmp_path / "k.cu").write_text(text)
    original, options = await prepare(executor, tmp_path / "k.cu"), GateOptions(sanitizer=False)
    if request.node.callspec.params["executor"] == "cpu":
        with pytest.raises(UnavailableError, match="CPU device"):
            await judge(executor, original, text, options)
        return
    outcome = await judge(executor, original, text.replace("* 2;", "* 2.0f;"), options)
    assert not outcome.rejected, outcome.reason
    assert (await judge(executor, original, text.replace("* 2;", "* 3;"), options)).verdict == "wrong"


@pytest.mark.asyncio(loop_scope="module")
async def test_the_gate_uses_the_geometry_that_a_helper_chooses(compare):
    helper = "template <class K> void go(K k, float* x, int n) { k<<<std::min((n + 31) / 32, 9), 32>>>(x, n); }\n"
    text = FILL + helper + host("go(fill, x, n);")
    assert not (await compare(text, ("x[i] = 1;", "x[i] = 1.f;"))).rejected
    assert (await compare(text, ("x[i] = 1;", "{ x[i] = 1; break; }"))).verdict == "wrong"
