"""Host code as experts write it: tensor maps, launch attributes, device-wide CUB, classes and std::."""

import asyncio
import pickle
import re
from pathlib import Path

import pytest

from benchmarks.cases import CASES
from benchmarks.harness import judge, prepare
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import LaunchAttributes, Pointer
from kopt_daemon.core.outcome import GateOptions, Outcome
from kopt_daemon.devices.child import load_data
from kopt_daemon.source.edits.rewrite import merge_proposal
from kopt_daemon.targets.cuda.candidate import prepare_candidate
from kopt_daemon.targets.cuda.coverage.variants import prepare_variants
from kopt_daemon.workload.binding import bind_plan, host_run, steps_of
from tests.targets.cuda.test_operators import ATOMIC, HEAD, LAUNCH, PUBLISH, STEPS, TOTAL, changed, launcher
from tests.workload.planned import prepared

TMA = (Path(__file__).parent / "host_code" / "tma_scale.cu").read_text()
SCALE = TMA[: TMA.index("__global__ void scale_tiles")] + (
    "void run(const float* x, float* y, int n, cudaStream_t stream) {\n"
    "    scale<<<(n + 255) / 256, 256, 0, stream>>>(x, y, n);\n}\n"
)
SUM = HEAD + TOTAL + launcher(LAUNCH)
CUB = "#include <cub/device/device_reduce.cuh>\n" + changed(
    SUM,
    LAUNCH,
    """size_t bytes = 0;
    void* scratch;
    cub::DeviceReduce::Sum(nullptr, bytes, x, result, n, stream);
    cudaMallocAsync(&scratch, bytes, stream);
    cub::DeviceReduce::Sum(scratch, bytes, x, result, n, stream);
    cudaFreeAsync(scratch, stream);""",
)
GRID = (
    "#include <cooperative_groups.h>\n"
    + HEAD
    + """__global__ void total(const int* x, int* result, int n) {
    if (blockIdx.x + threadIdx.x == 0) *result = 0;
    cooperative_groups::this_grid().sync();
    int sum = 0;
    for (size_t i = blockIdx.x * 64 + threadIdx.x; i < n; i += gridDim.x * 64) sum += x[i];
    atomicAdd(result, sum);
}
"""
    + launcher("""int blocks, processors;
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, total, 64, 0);
    cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0);
    void* arguments[] = {(void*)&x, (void*)&result, (void*)&n};
    cudaLaunchCooperativeKernel((void*)total, blocks * processors, 64, arguments, 0, stream);""")
)
CONFIGURED = """cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {2, 1, 1};
    cudaLaunchConfig_t config = {2, 1, 0, stream, &attribute, 1};
    cudaLaunchKernelEx(&config, publish, sum, result);"""
CLUSTER = HEAD + ATOMIC.replace("{ *result", "{ if (blockIdx.x) *result") + launcher(STEPS.replace(PUBLISH, CONFIGURED))


def candidate_of(original, text):
    candidate = prepare_candidate(prepared(original), text)
    assert not isinstance(candidate, Outcome), candidate.reason
    return candidate.builds[0]


def steps_at(build, n, **offsets):
    return steps_of(build, bind_plan(build.plan, {"n": n}), offsets).launches


def test_a_tensor_map_is_recorded_where_the_driver_would_make_it():
    build = candidate_of(SCALE, TMA)
    for n in (1000, 7):
        ((_, tensor),) = steps_at(build, n)[0].arguments[0].fields
        assert (tensor.base, tensor.sizes, tensor.box) == (Pointer(buffer="x"), (n,), (256,))
    assert [each.instance for each in steps_at(build, 1000, x=4)] == ["scale"]


def test_host_code_is_told_of_each_architecture_that_is_verified():
    original = prepared(SCALE)
    variants = prepare_variants(
        original,
        prepare_candidate(
            original, changed(TMA, "major >= 9 && describe(&map, x, n)", "describe(&map, x, n) || major >= 8")
        ),
    )
    launched = {each.name: steps_at(each.pair[1].builds[0], 9)[0].instance for each in variants}
    assert (launched["sm_75"], launched["sm_80"]) == ("scale", "scale_tiles")


def test_a_reply_brings_its_headers_and_host_functions():
    original = prepared(SCALE[SCALE.index("__global__") :])
    start = TMA.index("    int major;")
    replaced = original.source.edited(original.source.text.rpartition("    scale<<<")[0] + TMA[start:])
    merged = merge_proposal(replaced, original.kernel, TMA[: TMA.index("void run(")])
    assert "cudaTypedefs.h" in merged.text
    assert steps_at(candidate_of(original.source.text, merged.text), 9)[0].instance == "scale_tiles"


def test_a_direct_call_of_the_driver_needs_a_program_that_links_it():
    direct = changed(TMA, "return encode(", "return cuTensorMapEncodeTiled(")
    assert "-lcuda" in prepare_candidate(prepared(SCALE), direct).reason
    start = "void start() { cuInit(0); }\n"
    assert steps_at(candidate_of(SCALE + start, direct + start), 9)[0].instance == "scale_tiles"


def test_launch_attributes_and_occupancy_are_recorded():
    assert steps_at(candidate_of(SUM, CLUSTER), 9)[1].geometry.attributes == LaunchAttributes(cluster=(2, 1, 1))
    build = candidate_of(SUM, GRID)
    steps, trace = host_run(build, bind_plan(build.plan, {"n": 9}))
    assert {each.probe for each in build.operator.branches} <= trace.probes
    geometry = steps.launches[0].geometry
    assert (geometry.grid[0], geometry.attributes.cooperative) == (32 * 132, True)


@pytest.mark.parametrize(
    ("attribute", "words"), [("AccessPolicyWindow", "L2"), ("ProgrammaticStreamSerialization", "before the last")]
)
def test_other_launch_attributes_are_refused(attribute, words):
    build = candidate_of(SUM, changed(CLUSTER, "ClusterDimension", attribute))
    with pytest.raises(InputError, match=words):
        steps_at(build, 9)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("static const int first = [&] { return n; }(); CALL(first)", "does something else"),
        ("static int count; CALL(n + ++count / 9999)", "changes with them"),
        ("static auto* count = new int; CALL(n + ++*count / 9999)", "a pointer"),
        ("cudaStream_t unset; total<<<1, 1, 0, unset>>>(x, result, n);", "another stream"),
        ("int spare; CALL(size)", '"size" is undefined'),
        ("CALL(n + !clock())", "calls clock"),
        ('CALL(n + !fopen("k.cu", "r"))', "calls fopen"),
        ('asm("nop"); CALL(n)', "`asm`"),
        ("std::cout << n << std::endl; CALL(n)", "prints"),
        ('if (n > 9) throw std::runtime_error("large"); CALL(n)', "throws: large"),
        ("if (n > 9) exit(0); CALL(n)", "ends the program"),
    ],
)
def test_what_host_code_may_not_do_is_named(code, words):
    code = re.sub(r"CALL\((.*)\)", r"total<<<1, 1, 0, stream>>>(x, result, \1);", code)
    candidate = prepare_candidate(prepared(SUM), changed(SUM, LAUNCH, code))
    if isinstance(candidate, Outcome):
        assert words in candidate.reason
        return
    with pytest.raises(InputError, match=words):
        [steps_at(candidate.builds[0], n) for n in (5, 50)]


def test_cub_launches_its_own_kernels_in_which_no_branch_is_seen():
    functor = "struct Add { __device__ int operator()(int a, int b) const { return a == 77 ? 0 : a + b; } };\n"
    text = CUB.replace("::Sum(", "::Reduce(").replace("n, stream);", "n, Add{}, 0, stream);")
    build = candidate_of(SUM, changed(text, "void run(", functor + "void run("))
    assert any(each.is_on_device for each in build.operator.branches)
    assert load_data(pickle.dumps(build)) == build
    small, large = ([each.instance for each in steps_at(build, n)] for n in (9, 1 << 20))
    assert (len(small), len(large)) == (1, 2)
    assert {*small, *large} <= build.binary.library.symbols.keys()


def test_host_code_may_have_classes_and_use_the_standard_library():
    helper = """struct Scratch {
    Scratch(size_t count, cudaStream_t stream) : stream(stream) { check(cudaMallocAsync(&data, 4 * count, stream)); }
    ~Scratch() { cudaFreeAsync(data, stream); }
    int* data;
    cudaStream_t stream;
};
"""
    code = """Scratch sum(1, stream);
    std::vector<int> starts = {n / 2, 0};
    std::sort(starts.begin(), starts.end());
    for (int start : starts) total<<<1, 32, 0, stream>>>(x + start, sum.data, n / 2);
    publish<<<1, 1, 0, stream>>>(sum.data, result);"""
    steps = steps_at(candidate_of(SUM, "#include <vector>\n" + HEAD + ATOMIC + helper + launcher(code)), 8)
    assert [each.arguments[0].offset for each in steps] == [0, 16, 0]


@pytest.mark.gpu
@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("executor", ["0"], indirect=True)
@pytest.mark.parametrize("name", ["TMA", "CUB", "GRID", "CLUSTER"])
async def test_it_passes_on_a_gpu(executor, tmp_path, name):
    (tmp_path / "k.cu").write_text(SCALE if name == "TMA" else SUM)
    original, candidate = await prepare(executor, tmp_path / "k.cu"), globals()[name]
    outcome, broken = await asyncio.gather(
        judge(executor, original, candidate, GateOptions(sanitizer=name == "CLUSTER")),
        executor.breaks_build(original, original.source.edited(candidate)),
    )
    assert not outcome.rejected, outcome.reason
    assert not broken
    assert all(each.status == "passed" for each in outcome.checks if each.name == "memcheck"), outcome.checks


@pytest.mark.gpu
@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("executor", ["0"], indirect=True)
@pytest.mark.parametrize(
    ("original", "candidate", "words"),
    [
        (SCALE, changed(TMA, "cuuint64_t(n)", "cuuint64_t(n - n % 2)"), "`y["),
        (SCALE, changed(TMA, "major >= 9 && describe(&map, x, n)", "describe(&map, x, n) || major == 8"), "sm_80"),
        (SUM, changed(GRID, "blocks * processors", "blocks * processors + 1"), "at once"),
        (SUM, changed(CLUSTER, "{2, 1, 0,", "{3, 1, 0,"), "multiple of the cluster"),
    ],
    ids=["short map", "TMA on Ampere", "too many blocks", "half a cluster"],
)
async def test_a_mistake_in_it_is_found_on_a_gpu(executor, tmp_path, original, candidate, words):
    (tmp_path / "k.cu").write_text(original)
    outcome = await judge(executor, await prepare(executor, tmp_path / "k.cu"), candidate, GateOptions(sanitizer=False))
    assert outcome.verdict == "wrong"
    assert words in outcome.reason


@pytest.mark.gpu
@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("executor", ["0"], indirect=True)
async def test_a_reduction_with_a_workspace_passes_on_a_gpu_and_builds(executor):
    case = CASES / "two-kernels-workspace"
    original, text = await prepare(executor, case / "original.cu"), (case / "candidate.cu").read_text()
    outcome = await judge(executor, original, text, GateOptions())
    assert not outcome.rejected, outcome.reason
    assert {each.status for each in outcome.checks if each.name.endswith("check")} == {"passed"}
    assert not await executor.breaks_build(original, original.source.edited(text))


@pytest.mark.gpu
@pytest.mark.counters
@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("executor", ["0"], indirect=True)
async def test_an_operator_is_profiled_by_its_slowest_kernel(executor, tmp_path):
    (tmp_path / "k.cu").write_text(SUM)
    text = HEAD + ATOMIC + launcher(STEPS)
    candidate = await executor.prepare_candidate(await prepare(executor, tmp_path / "k.cu"), text)
    (timing,) = await executor.bench(candidate, [{"n": 1 << 17}])
    diagnosis = await executor.profile(candidate, timing, lambda _: None)
    assert re.match(r"3 steps: `cudaMemsetAsync` .*, `total` .*, `publish` .* is about `total`", diagnosis.summary)
    assert diagnosis.line_shares, diagnosis.note
    assert "sum += x[i]" in text.splitlines()[max(diagnosis.line_shares, key=diagnosis.line_shares.get) - 1]
