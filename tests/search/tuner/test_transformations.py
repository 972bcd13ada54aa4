"""Each of the tuner's transformations, compiled and checked against its original on the real CPU device."""

from pathlib import Path

import pytest
import pytest_asyncio

from kopt_daemon.core.outcome import GateOptions
from kopt_daemon.core.records import RunRecord
from kopt_daemon.core.run import Run, Version
from kopt_daemon.core.settings import Settings
from kopt_daemon.core.shape import WeightedShape
from kopt_daemon.core.source import Project, Source
from kopt_daemon.llm.file_providers import Replay
from kopt_daemon.search.driver import SearchDriver
from kopt_daemon.search.journal import Journal
from kopt_daemon.search.trials import Origin
from kopt_daemon.search.tuner.space import Space
from kopt_daemon.source.declarations.kernels import select_kernels
from kopt_daemon.store.store import Store
from kopt_daemon.targets.cuda.search.target import optimize
from kopt_daemon.targets.cuda.search.trials import KernelTrials
from kopt_daemon.targets.local import LocalExecutors

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]
KERNELS = Path(__file__).with_name("drafts.cu")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cpu():
    executors = LocalExecutors()
    yield await executors.get("cpu")
    await executors.close()


async def prepare(cpu, name, edit=str):
    source = Source(path=str(KERNELS), text=edit(KERNELS.read_text()))
    original = await cpu.prepare(source, select_kernels(source, name)[0], Project())
    assert original.builds, original.reason
    return original


async def space_of(cpu, name, edit=str):
    original = await prepare(cpu, name, edit)
    plan = original.builds[0].plan
    shapes = (WeightedShape(shape=dict.fromkeys(plan.dimensions, 512)),)
    first = Version(number=0, author="user", text=original.source.text)
    record = RunRecord(run=Run.model_construct(device=cpu.facts), settings=Settings(), shapes=shapes, versions=(first,))
    trials = KernelTrials(original, cpu, Journal(record, store=None, report=None))
    return trials, Space(original, trials.shapes[0], trials.build, plan.tunables)


@pytest.mark.parametrize(
    ("kernel", "config", "expected"),
    [
        ("flip", {"stage-store": "8"}, "tile[threadIdx.x][line]"),
        (
            "flip",
            {"swap-axes": "y", "block-shape": "8x32", "coarsen-by": "y4"},
            "dim3((width + threads.y * kItemsPerThread - 1) / (threads.y * kItemsPerThread), ",
        ),
        ("flip", {"block-shape": "32x4"}, "(height + threads.y * 4 - 1) / (threads.y * 4), 4)"),
        ("flip", {"coarsen-by": "x4 with loads first"}, "out[x * h + y] = results[item];"),
        ("row_norm", {"warp-per-row": "32", "block-shape": "256", "unroll-by": "4"}, "if (lane == 0) {"),
        ("dot", {"coarsen-by": "x4"}, "sum += i < n ? a[i] * b[i] : 0.0f;"),
        ("dot", {"THREADS": "64", "launch-bounds": "full"}, "#define THREADS 64"),
        ("count", {"coarsen-by": "x8", "private-bins": "on"}, "__shared__ int block_counts[16];"),
        ("count", {"vectorize": "16", "private-bins": "on"}, "&block_counts[keys_pack.item[lane] % 16]"),
        ("add_bias", {"block-shape": "64", "vectorize": "16"}, "reinterpret_cast<Pack2<__half>*>(y + first) = y_pack;"),
        ("momentum", {"vectorize": "32"}, "(size_t)weight != (size_t)speed"),
        ("product", {"swap-axes": "y", "register-tile": "2x4"}, "sum[iy][ix] +="),
        ("mirror", {"SIDE": "8", "fold-rows": "2", "pad-shared": "1"}, "dim3(SIDE, SIDE / kRowsPerThread)"),
        (
            "gravity",
            {"multiply-powers": "on", "float-literals": "on", "reciprocals": "throughout", "warp-per-row": "8"},
            "other.mass * rsqrt(square(other.x - x) + 0.25f)",
        ),
        ("totals", {"shrink-grid": "4", "merge-atomics": "warp"}, "if (sum_sum != 0) warp_atomic_add(sum, sum_sum);"),
        ("row_norm", {"register-tile": "2"}, "squares[ix] += v * v;"),
        ("count_low", {"warp-per-row": "4", "unroll-by": "4"}, "r += gridDim.x * (blockDim.x / 4)"),
        ("tally", {"coarsen-by": "x4", "private-bins": "on"}, "add_to_counts(keys[i] % bins, 1);"),
        ("center", {"vectorize-rows": "8"}, "for (int c = packed_2 + threadIdx.x;"),
        ("row_sums", {"register-sums": "on", "warp-per-row": "32"}, "if (lane == 0) sums[r] = 1;"),
        ("invert", {"vectorize": "8"}, "(out + y * w + first) = out_pack;"),
    ],
)
async def test_a_transformation_keeps_the_result(cpu, kernel, config, expected):
    trials, space = await space_of(cpu, kernel)
    variant = await space.render(config)
    assert variant.config == config
    assert expected in variant.source.text
    built = await trials.build(variant.source)
    assert not hasattr(built, "verdict"), built.reason
    outcome = await cpu.judge(trials.original, built, GateOptions())
    assert outcome.verdict == "correct", outcome.reason


@pytest.mark.parametrize(
    ("kernel", "knob"),
    [
        ("running_sum", "warp-per-row"),
        ("running_sum", "PASSES"),
        ("mirror", "coarsen-by"),
        ("mirror", "block-shape"),
        ("product", "stage-store"),
        ("flip", "register-tile"),
        ("dot", "swap-axes"),
    ],
)
async def test_a_knob_is_left_out_where_it_would_break_the_kernel(cpu, kernel, knob):
    _, space = await space_of(cpu, kernel)
    assert space.knobs
    assert knob not in [each.name for each in space.knobs]


async def test_a_variant_that_cuda_would_refuse_is_not_run(cpu):
    trials, space = await space_of(cpu, "mirror")
    assert await trials.screen((await space.render({"SIDE": "64"})).source, Origin("tuner", "")) is None


async def test_a_files_line_ends_tabs_and_comments_are_kept(cpu):
    _, space = await space_of(cpu, "flip", lambda text: text.replace("    ", "\t").replace("\n", "\r\n"))
    text = (await space.render({"coarsen-by": "x2"})).source.text
    assert "constexpr int kItemsPerThread = 2;\r\n\r\n// Transposes, and halves.\r\n__global__" in text
    assert "\t\tif (x >= w || y >= h) continue;  // µ: outside\r\n" in text
    assert "\n" not in text.replace("\r\n", "")


async def test_a_new_constant_stands_apart_from_the_line_above(cpu):
    _, space = await space_of(cpu, "flip", lambda text: text.replace(".h>\n\n", ".h>\n"))
    assert ".h>\n\nconstexpr int kItemsPerThread = 2;\n\n//" in (await space.render({"coarsen-by": "x2"})).source.text


@pytest.mark.parametrize(
    "above",
    [
        "/*\n  Transposes,\n\n  and halves.\n*/",
        "// kopt: assume h > 1\n\n// Transposes.",
        "/* Transposes. */\n// kopt: assume h > 1\n",
    ],
)
async def test_a_new_constant_goes_above_the_kernels_comments_and_annotations(cpu, above):
    trials, space = await space_of(cpu, "flip", lambda text: text.replace("// Transposes, and halves.", above))
    source = (await space.render({"coarsen-by": "x2"})).source
    assert f"kItemsPerThread = 2;\n\n{above}\n__global__" in source.text
    assert not hasattr(await trials.build(source), "verdict")


async def test_a_new_constant_stays_out_of_a_comment_that_begins_beside_code(cpu):
    above = "struct Unused {};  /* One,\n * and two. */\n"
    _, space = await space_of(cpu, "flip", lambda text: text.replace("// Transposes, and halves.\n", above))
    assert f"{above}\nconstexpr int kItems" in (await space.render({"coarsen-by": "x2"})).source.text


async def run_on_cpu(cpu, tmp_path, kernel, provider=None):
    store = Store(tmp_path / "store.sqlite")
    try:
        return await optimize(
            await prepare(cpu, kernel), (), SearchDriver(Settings(), cpu, store, provider, lambda _: None)
        )
    finally:
        await store.close()


async def test_without_a_gpu_the_variant_that_removes_a_finding_is_offered_untimed(cpu, tmp_path):
    run = await run_on_cpu(cpu, tmp_path, "mirror")
    assert (run.verdict, run.speedup, run.offer.outcome.screening) == ("correct", None, False)
    assert "+    __shared__ float patch[SIDE][SIDE + 1];" in run.patch


async def test_a_replayed_proposal_is_repaired_and_offered(cpu, tmp_path):
    reply = """```cuda
__global__ void running_sum(const float* in, float* out, int rows, int length) {
    int r = blockIdx.x * blockDim.x + threadIdx.x;
    float sum = 0.0f;
    for (int j = 0; r < rows && j < length; ++j) out[r * length + j] = (sum += in[r * length + j]) * FACTOR;
}
```"""
    (tmp_path / "running_sum.r1.p1.reply.md").write_text(reply.replace("FACTOR", "3"))
    (tmp_path / "running_sum.r1.p1.fix1.reply.md").write_text(reply.replace("FACTOR", "PASSES"))
    run = await run_on_cpu(cpu, tmp_path, "running_sum", Replay(str(tmp_path)))
    assert (run.verdict, run.offer.author) == ("correct", "model")
    assert "* PASSES;" in run.patch


async def test_a_candidate_with_large_shared_memory_gets_its_opt_in(cpu):
    trials, _ = await space_of(cpu, "count")
    source = trials.original.source
    built = await trials.build(source.edited(source.text.replace("128>>>(keys", "128, 65536>>>(keys")))
    assert "cudaFuncSetAttribute(count, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536);" in built.source.text
