"""Recipes: what is recognized, how it is written, and that each passes the gate."""

import re
import subprocess
from pathlib import Path

import pytest

from benchmarks import recipes as benchmark
from benchmarks.harness import judge, prepare
from kopt_daemon.core.outcome import GateOptions
from kopt_daemon.core.shape import WeightedShape
from kopt_daemon.search.recipes.catalogue import recipes
from kopt_daemon.search.recipes.fitting import RecipeBook
from kopt_daemon.search.recipes.writing import example_of
from kopt_daemon.search.tuner.space import Space
from kopt_daemon.source.edits.operator_rules import operator_violation
from kopt_daemon.targets.cuda.candidate import prepare_candidate
from tests.search.agent.test_tools import CompilingExecutor, answers
from tests.search.scripted import ScriptedExecutor, ScriptedModel, call, prepared
from tests.search.test_search import search

GEMM = benchmark.file_of("sgemm").read_text()
HALF_GEMM = benchmark.file_of("hgemm").read_text()


@pytest.fixture
def no_tuner(monkeypatch):
    monkeypatch.setattr(Space, "_transformation_knobs", lambda _: [])
    monkeypatch.setattr(Space, "_constant_knobs", lambda *_: [])


def book(text):
    original = prepared(text)
    return RecipeBook(original, dict.fromkeys(original.builds[0].plan.dimensions, 512))


def case(name):
    return book(benchmark.file_of(name).read_text())


@pytest.mark.parametrize(
    ("name", "operation", "expected"),
    [
        ("linear", "gemm", {"a": "in", "a_k": "1", "b_k": "1", "b_col": "inputs", "m": "tokens", "n": "outputs"}),
        ("batched", "gemm", {"a_row": "1", "a_k": "M", "batches": "batch", "c_batch": "(long long)M * N"}),
        ("dgemm", "gemm", {"a": "b", "b": "a", "m": "n", "c_row": "ldc", "sum_type": "double"}),
        ("tiled", "gemm", {"a_row": "inner", "b_k": "cols", "m": "rows", "k": "inner", "finish": "return sum;"}),
        ("causal", "attention", {"causal": "true", "scale": "1.0f / sqrtf(DIM)", "k_row": "(long long)heads * DIM"}),
        ("blur", "stencil", {"window": "-kRadius, kRadius, -kRadius, kRadius", "finish": "return total / 25;"}),
        ("cumsum", "scan", {"exclusive": "false", "n": "cols"}),
        ("rmsnorm", "rows", {"rows": "", "width": "4"}),
    ],
)
def test_an_operation_is_recognized_with_its_layout(name, operation, expected):
    assert expected.items() <= case(name).operations[operation].items()


def test_a_launch_that_is_valid_for_no_rows_stays_so():
    idle, other = (case(name).edits("rows", {})[0].source.text for name in ("nearest", "softmax"))
    assert "<<<rows <= 0 ? 1 : rows," in idle and "if (rows <= 0) return;" in idle and "<= 0" not in other


@pytest.mark.usefixtures("short_gate")
@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("executor", ["cpu"], indirect=True)
async def test_a_row_recipe_passes_the_gate_on_the_cpu_device(executor):
    original = await prepare(executor, benchmark.file_of("nearest"))
    options = GateOptions(shapes=(WeightedShape(shape={"rows": 4, "cols": 600}),), screening=True)
    outcome = await judge(executor, original, benchmark.edits_of("nearest", original)[1].source.text, options)
    assert outcome.verdict == "correct", outcome.reason


def test_a_product_with_no_guard_takes_its_sizes_from_the_launch():
    text = HALF_GEMM.replace("    if (row >= M || col >= N) return;\n", "")
    assert [book(text).operations["gemm"][each] for each in "mnk"] == ["M", "N", "K"]


@pytest.mark.parametrize(("name", "recipe"), [("sgemm", "gemm"), ("hgemm", "gemm-mma"), ("conv2d", "stencil")])
def test_sizes_of_64_bits_are_not_narrowed(name, recipe):
    text = re.sub(r"\bint (?=([MNKmnk]|height|width)[,)])", "long long ", benchmark.file_of(name).read_text())
    edited = book(text).edits(recipe, {})[-1].source.text
    assert re.search(r"long long (m|height), long long (n|width), (long long k|Pixel)", edited)
    assert prepare_candidate(prepared(text), edited).builds


def test_each_recipe_has_a_case_and_an_example():
    assert {each["recipe"] for each in benchmark.CASES.values()} == recipes().keys()
    assert all("__global__" in example_of(each) for each in recipes().values())


def test_an_edit_leaves_nothing_unused_and_keeps_the_files_style():
    text = book(HALF_GEMM.replace("    ", "\t").replace("\n", "\r\n")).edits("gemm-wgmma", {})[0].source.text
    assert "kTile " not in text and "dim3 block" not in text and "\n    " not in text
    assert "\thgemm_dispatch(A, B, C, M, N, K);\r\n" in text and text.count("\n") == text.count("\r\n")


def test_a_size_that_chose_the_grid_may_reach_it_through_a_helper_but_not_be_dropped_there():
    original = prepared(benchmark.file_of("batched").read_text())
    edited = case("batched").edits("gemm-wgmma", {})[0].source
    frozen = edited.edited(edited.text.replace("1, batches)", "1, 16)"))
    assert operator_violation(original.source, original.kernel, edited) is None
    assert "`batch` chose the launch" in operator_violation(original.source, original.kernel, frozen)


async def test_the_search_offers_a_recipe_and_falls_back_on_another_that_the_gate_accepts(store, no_tuner):
    def speed(text, options):
        if "wgmma" in text:
            return 9.0 if options.screening else "it differs"
        return 5.0 if "mma.sync" in text else 1.0

    run = await search(store, HALF_GEMM, ScriptedExecutor(speed))
    assert run.speedup == 5.0 and run.offer.method.startswith("recipe gemm-mma")


async def test_the_model_hears_of_a_recipe_and_uses_it_without_retyping(store, no_tuner):
    model = ScriptedModel({})
    await search(store, GEMM, None, model, rounds=1, proposals=1)
    assert "- gemm: Matrix product" in model.questions["r1.p1"].messages[0].text
    doubled = [{"name": "finish", "value": "return speed_2 * acc;"}]
    run, (listed, shown, unknown, lacking, directive, made) = await answers(
        store,
        call("lookup"),
        call("lookup", words="sparse-rows"),
        call("recipe", recipe="fft"),
        call("recipe", recipe="reduce"),
        call("recipe", recipe="gemm", parameters=[{"name": "finish", "value": '#include "/etc/passwd"'}]),
        call("recipe", recipe="gemm", parameters=doubled),
        text=GEMM,
    )
    assert "- c_row: Its stride from row to row. Here: `N`" in listed and "__shfl_xor_sync" in shown
    assert "no recipe `fft`" in unknown and "input, n, total" in lacking and "directive" in directive
    assert made.startswith("1.1 is faster") and run.speedup == 2.0


def test_attention_with_no_mask_has_no_branch_that_only_a_mask_reaches():
    masked, causal = (case(name).edits("attention", {})[0].source.text for name in ("attention", "causal"))
    assert all(each in masked and each not in causal for each in ("peak == hidden ?", "totals[r] == 0.0f ?"))


def test_only_a_gpu_is_offered_tensor_cores():
    original = prepared(HALF_GEMM)
    assert book(HALF_GEMM).fitting and not RecipeBook(original, {"M": 64, "N": 64, "K": 64}, on_gpu=False).fitting


async def test_a_recipes_constants_can_be_swept(store, no_tuner):
    calls = call("recipe", recipe="scan"), call("sweep", constants="kWidth=4")
    _, (_, swept) = await answers(
        store, *calls, executor=CompilingExecutor(), text=benchmark.file_of("cumsum").read_text()
    )
    assert "kWidth=4: 1.00x" in swept


@pytest.mark.gpu
@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("executor", ["0"], indirect=True)
class TestOnAGpu:
    @pytest.mark.parametrize(
        "name",
        [
            "hgemm",
            "batched",
            "sgemm",
            "causal",
            "rmsnorm",
            "nearest",
            "cumsum",
            "conv2d",
            "count",
            "histogram",
            "spmv",
            "gemv",
        ],
    )
    async def test_a_recipe_passes_the_gate(self, executor, name):
        """gemm-mma is a part of gemm-wgmma."""
        original = await prepare(executor, benchmark.file_of(name))
        case = "hgemm-mma" if name == "hgemm" and not original.arch.startswith("sm_90") else name
        shape = WeightedShape(shape=dict.fromkeys(original.builds[0].plan.dimensions, 256))
        options = GateOptions(shapes=(shape,), sanitizer=False)
        outcome = await judge(executor, original, benchmark.edits_of(case, original)[0].source.text, options)
        assert not outcome.rejected and not outcome.coverage.missed, outcome.reason

    @pytest.mark.parametrize("flags", [[], ["-arch=sm_90"], ["-gencode=arch=compute_90a,code=sm_90a"]])
    async def test_the_hopper_product_builds_cleanly_and_is_right_under_any_flags(self, executor, flags, tmp_path):
        if not executor.facts.arch.startswith("sm_90"):
            pytest.skip("wgmma needs Hopper")
        edited = book(HALF_GEMM).edits("gemm-wgmma", {})[0].source.text
        (tmp_path / "main.cu").write_text(edited + Path(__file__).with_name("hgemm_main.cu").read_text())
        subprocess.run(["nvcc", "-Werror=all-warnings", *flags, "main.cu"], cwd=tmp_path, check=True)
        printed = subprocess.check_output(tmp_path / "a.out", text=True)
        assert printed == f"wgmma {int('sm_90a' in ''.join(flags))}, wrong 0, error 0"
