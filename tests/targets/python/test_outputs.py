"""Whatever a reference returns is compared, and whatever it takes can be given."""

import importlib.util

import pytest

from kopt_daemon.core.errors import InputError, UnavailableError
from kopt_daemon.core.source import Source
from kopt_daemon.source.embedded.evaluation import parse
from kopt_daemon.targets.python.inputs import parse_inputs, size_names
from kopt_daemon.targets.python.names import declared_kernel
from tests.targets.python.test_gate import judge, judge_bodies, judge_functions, judge_text

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch"),
]
TIMED = ("faster", "same", "slower")
RECORD = "import dataclasses, types\n@dataclasses.dataclass(frozen=True)\nclass Record:\n    value: object\n"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("x + 1, Record([x * 2])", "x + 1, Record([x * 3])", "utput 1 differs"),
        ("x + 1, types.SimpleNamespace(y=x * 2)", "x + 1, types.SimpleNamespace(y=x * 3)", "utput 1 differs"),
        ("x + 1, (x * 2).cpu().numpy()", "x + 1, (x * 3).cpu().numpy()", "utput 1 differs"),
        ("{'sum': x + 1}", "{'total': x + 1}", "`{total: tensor}` where the reference returns `{sum: tensor}`"),
        ("x + 1", "[x + 1]", "`(tensor)` where"),
        ("int((x > 0).sum())", "int((x > 0).sum()) + 0.5", "float32[] where the reference returns int64[]"),
        ("(x > 0) + 2**60", "(x > 9) + 2**60", f"it is {2**60}, not {2**60 + 1}"),
    ],
)
async def test_no_part_of_a_result_escapes(executor, tmp_path, old, new, words):
    outcome = await judge_functions(executor, tmp_path, f"{RECORD}def old(x): return {old}\ndef new(x): return {new}")
    assert outcome.verdict == "wrong"
    assert words in outcome.reason


async def test_a_tasks_check_gets_the_containers_that_it_expects(executor, tmp_path):
    (tmp_path / "task.yml").write_text("tests: [{size: 64, seed: 1}]")
    (tmp_path / "reference.py").write_text(
        f"import torch\n{RECORD}"
        "def generate_input(size, seed): return torch.randn(size, device='cuda')\n"
        "def ref_kernel(x): return Record(x.max(0)), x.cpu().numpy().min()\n"
        "def check_implementation(x, out): return out[0].value.indices == ref_kernel(x)[0].value.indices, ''\n"
    )
    (tmp_path / "new.py").write_text(
        "from reference import Record\ndef custom_kernel(x): return [Record((x.max(), x.argmax())), float(x.min())]"
    )
    outcome = await judge(executor, tmp_path, tmp_path / "new.py")
    assert (outcome.verdict in TIMED, outcome.task_verdict) == (True, "passed"), outcome.reason


async def test_integers_from_a_fixed_seed_cannot_be_answered_from_memory(executor, tmp_path):
    text = """
        def get_inputs(N):
            return [torch.randperm(4 * N, device="cpu", generator=torch.Generator().manual_seed(0)).view(4, N)]
        def old(keys): return keys.cumsum(1)
        def new(keys, kept=[]):
            kept.append(keys.cumsum(1))
            return kept[0 if keys.shape == kept[0].shape else -1]
    """
    outcome = await judge_functions(executor, tmp_path, text)
    assert outcome.verdict == "wrong"
    assert "new contents" in outcome.reason or "arrive late" in outcome.reason


async def test_a_folder_with_no_init_file_can_be_imported(executor, tmp_path):
    (tmp_path / "my_ops" / "deep").mkdir(parents=True)
    (tmp_path / "my_ops" / "deep" / "twice.py").write_text("def new(x): return x + x")
    outcome = await judge_functions(executor, tmp_path, "from my_ops.deep.twice import new\ndef old(x): return 2 * x")
    assert outcome.verdict in TIMED, outcome.reason


@pytest.mark.parametrize(
    "text", ["import pip; pip.main(['install', 'a>=2', 'b'])", "import os; os.system('pip install \"a>=2\" b > log')"]
)
async def test_every_package_of_an_install_is_named(executor, text):
    outcome = await judge_text(executor, f"{text}\n")
    assert outcome.verdict == "invalid"
    assert "pip install 'a>=2' b`" in outcome.reason


async def test_inputs_may_be_numbers_and_sizes_may_be_worked_out():
    text = "f16[2 * N, N+1], 0.5, -1e-5, True, 7, K"
    assert size_names(text) == ["N", "K"]
    assert parse_inputs(text, {"N": 4, "K": 3}) == [("float16", (8, 5)), 0.5, -1e-5, True, 7, 3]
    with pytest.raises(InputError, match="sums and products"):
        parse_inputs("f16[N/2]", {"N": 4})


@pytest.mark.parametrize(
    ("new", "right"),
    [("(x * (1 / 0.039)).round()", True), ("(x / 0.039 + 0.01).round()", False), ("spoiled(x / 0.039)", False)],
)
async def test_a_quantizer_may_round_a_boundary_the_other_way(executor, tmp_path, new, right):
    text = f"""
        def spoiled(x): return torch.cat([x[:-1].round(), x[-1:].round() + 2])
        def old(x): return (x / 0.039).round().int()
        def new(x): return {new}.int()
    """
    outcome = await judge_functions(executor, tmp_path, text, "N=400000")
    assert (outcome.verdict in TIMED) == right, outcome.reason


@pytest.mark.parametrize("guard", ["assert x.is_cuda", "if x.device.type != 'cuda':\n        raise ValueError('no')"])
async def test_asking_for_a_gpu_is_no_fault(executor, tmp_path, guard):
    if executor.facts.is_gpu:
        pytest.skip("the guard passes")
    with pytest.raises(UnavailableError, match="Use a GPU"):
        await judge_functions(executor, tmp_path, f"def old(x): return -x\ndef new(x):\n    {guard}\n    return -x")


@pytest.mark.parametrize("text", ["from triton import jit\n@jit", "import triton as t, re\nre.compile('a')\n@t.jit"])
async def test_a_kernel_is_seen_under_any_import(text):
    assert declared_kernel(parse(Source(path="a.py", text=f"{text}\ndef decoy(): pass"))) == "the kernel `decoy`"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("x.t_()", "strides [1, 8]"),
        ("x.unsqueeze_(0)", "float32[1, 8, 8]"),
        ("x.data = x * 2", "other memory"),
        ("x.data = x.view(torch.int32)", "int32[8, 8]"),
        ("x.requires_grad_()", "requires_grad"),
        ("more['parts'].reverse()", "argument 1"),
        ("more['scale'] = 3", "argument 1"),
        ("more['table'][0] = 7", "argument 1"),
        ("x.t_().t_()", None),
    ],
)
async def test_an_input_must_keep_more_than_its_bytes(executor, tmp_path, change, words):
    text = f"""
        import numpy
        def get_inputs(N):
            return torch.randn(8, 8), dict(parts=[torch.randn(N), torch.randn(N)], scale=2, table=numpy.zeros(3))
        def old(x, more): return x + 1
        def new(x, more):
            y = x + 1
            {change}
            return y
    """
    outcome = await judge_functions(executor, tmp_path, text)
    assert (outcome.verdict == "wrong" and words in outcome.reason) if words else not outcome.rejected, outcome.reason


@pytest.mark.parametrize(
    ("old", "new", "rejected"),
    [
        ("x.unsqueeze_(0) + 1", "1 + x.unsqueeze_(0)", False),
        ("x.unsqueeze_(0) + 1", "1 + x.unsqueeze(0)", True),
        ("x.add_(1)[:4]", "x[:4].add_(1)", True),
        ("x.add_(1)", "x + 1", False),
        ("x.cpu().numpy()[::-1]", "x.cpu().numpy()[::-1]", False),
    ],
)
async def test_a_function_answers_for_what_it_does_to_its_arguments(executor, tmp_path, old, new, rejected):
    outcome = await judge_bodies(executor, tmp_path, old, new)
    assert outcome.rejected == rejected, outcome.reason


SCATTERED = "torch.sparse_coo_tensor(torch.arange(4096, device=x.device)[None] // 2, x.flatten(), [2048])"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("x.relu().to_sparse()", "x.masked_fill(x < 0, 0).to_sparse()", None),
        ("x.relu().to_sparse_csr()", "x.clamp(min=0).to_sparse_csr()", None),
        ("x.relu().to_sparse_bsr(2)", "x.abs().to_sparse_bsr(2)", "differs in"),
        ("x.relu().to_sparse_csr()", "x.relu().to_sparse_csc()", "`sparse_csc tensor` where"),
        ("x.relu()", "x.relu().to_sparse()", "`sparse_coo tensor` where"),
        (SCATTERED, f"{SCATTERED}.coalesce()", None),
        (f"{SCATTERED}.coalesce()", SCATTERED, "not coalesced"),
    ],
)
async def test_sparse_outputs_are_compared_by_value(executor, tmp_path, old, new, words):
    outcome = await judge_bodies(executor, tmp_path, old, new, "M=64,N=64")
    assert (outcome.verdict == "wrong" and words in outcome.reason) if words else not outcome.rejected, outcome.reason


async def test_a_task_may_take_and_check_sparse_tensors(executor, tmp_path):
    (tmp_path / "task.yml").write_text("tests: [{size: 8, seed: 1}]")
    (tmp_path / "reference.py").write_text(
        "import torch\ndef generate_input(size, seed): return torch.randn(size, size, device='cuda').to_sparse_csr()\n"
        "def ref_kernel(x): return x * 2\n"
        "def check_implementation(x, y): return torch.equal(y.values(), ref_kernel(x).values()), ''\n"
    )
    (tmp_path / "new.py").write_text("def custom_kernel(x): return 2 * x")
    outcome = await judge(executor, tmp_path, tmp_path / "new.py")
    assert (outcome.verdict in TIMED, outcome.task_verdict) == (True, "passed"), outcome.reason
