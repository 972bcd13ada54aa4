"""Special values, other layouts, size 0, and weights that are created in another order."""

import importlib.util

import pytest

from tests.targets.python.test_gate import judge, judge_bodies, judge_functions, needs_triton

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch"),
]
FLAT = "torch.as_strided(x, x.shape, (x.shape[1], 1))"
BY_HALVES = "torch.stack([(h - (m := h.amax(1, True))).exp().sum(1).log() + m[:, 0] for h in x.chunk(2, 1)])"


@pytest.mark.parametrize(
    ("dtype", "old", "new", "words"),
    [
        ("float32", "x.logsumexp(1)", f"{BY_HALVES}.logsumexp(0)", "masked by -inf"),
        ("float32", "x.amax(1)", "x.masked_fill(x != x, -torch.inf).amax(1)", "some NaN"),
        ("float32", "x.exp().copysign(x)", "torch.where(x < 0, -x.exp(), x.exp())", "zeros of both signs"),
        ("float32", "x.var(1, correction=0)", "(x * x).mean(1) - x.mean(1) ** 2", "large mean"),
        ("float16", "(x.float() ** 2 / 64).half()", "x * x / 64", "overflow fp16"),
        ("float32", "x.sum(1)", "x.reshape(len(x), -1).sum(1)", "first dimension of 0"),
        ("float32", "x * 2", f"{FLAT} * 2", "slices of wider"),
        ("float32", "x * 2", f"(x if x.stride(1) == 1 else {FLAT}) * 2", "transposed"),
        ("float32", "x * 2", "(x.view(-1) * 2).view(x.shape)", "slices of wider"),
        ("float32", "x @ torch.eye(64, device=x.device)", "x.clone()", None),
        ("float32", f"{FLAT} * 2", "x.contiguous() * 2", None),
        ("float32", "torch.layer_norm(x, [64])",
         "(d := x - x.mean(1, True)) * ((d * d).mean(1, True) + 1e-5).rsqrt()", None),
        ("float16", "x * (x * x).mean(1, True).rsqrt()", "(x * (x.float() ** 2).mean(1, True).rsqrt()).half()", None),
    ],
    ids=["mask", "nan", "zeros", "mean", "fp16", "empty", "slice", "transpose", "view", "times zero", "dense", "norm",
         "wider"],
)  # fmt: skip
async def test_a_function_must_take_what_the_old_one_takes(executor, tmp_path, dtype, old, new, words):
    text = f"def old(x): return {old}\ndef new(x): return {new}\n"
    text += f"def get_inputs(N): return torch.randn(N, 64, dtype=torch.{dtype})\n"
    outcome = await judge_functions(executor, tmp_path, text, "N=48")
    assert outcome.rejected == bool(words) and (words or "") in outcome.reason, outcome.reason


PAIR = "torch.randn(N, 64), torch.randn(N, 64)"
OUT = f"{PAIR}, torch.zeros(N, 64)"
MASKED = "torch.randn(N, 64), torch.rand(N, 64) < 0.5"
WHOLE_TILES = "x[:, : x.shape[1] // 16 * 16].sum(1) + y.sum(1)"


@pytest.mark.parametrize(
    ("inputs", "old", "new", "words"),
    [
        (PAIR, "x * 2", "x * 2 + 0 * y.clamp(-9, 9)", "never reads"),
        (OUT, "torch.add(x, y, out=out)", "out.add_(x + y)", "never reads"),
        (MASKED, "x.where(y, 0).sum(1)", "(x.clamp(min=-1e30) * y).sum(1)", "some NaN"),
        (OUT, "torch.add(x, y, out=out)", "out.copy_(x).add_(y)", "as an input and as the output"),
        (OUT, "torch.add(x, y, out=out)", "out.copy_(x + y)", None),
        (OUT, "out.copy_(x.flip(1) + y.flip(1))", "out.zero_().add_(x.flip(1)).add_(y.flip(1))", None),
        (PAIR, "x + y", "x.contiguous().view(torch.int64).view(x.dtype) + y if x.shape[1] == 64 else x + y",
         "off alignment"),
        (PAIR, "x.sum(1) + y.sum(1)", WHOLE_TILES, "no tile divides"),
        (PAIR, "x.sum(1) + y.sum(1)", "x.unflatten(1, (x.shape[1] // 16, 16)).sum((1, 2)) + y.sum(1)", None),
    ],
    ids=["beta", "output", "mask", "in place", "right in place", "not elementwise", "alignment", "tail", "refuses"],
)  # fmt: skip
async def test_a_function_must_take_what_its_callers_may_bring(executor, tmp_path, inputs, old, new, words):
    text = f"def old(x, y, out=None): return {old}\ndef new(x, y, out=None): return {new}\n"
    outcome = await judge_functions(executor, tmp_path, f"{text}def get_inputs(N): return {inputs}\n", "N=48")
    assert outcome.rejected == bool(words) and (words or "") in outcome.reason, outcome.reason


@pytest.mark.parametrize(
    ("inputs", "old", "new", "words"),
    [
        ("torch.randn(N, 1024)", "x.sum(1)", "x[:, :1024].sum(1)", "twice as large"),
        ("torch.randn(N, N)", "x.amax(1)", "x[:, :8192].amax(1)", "last dimension many times"),
        ("torch.randn(N, 64), N", "x.sum(0) / n", "x[:4096].sum(0) / n", "first dimension many times"),
        ("torch.randn(N, 64)", "x.sum(1)", "x.sum(1) if x.shape[1] <= 64 else 1 / 0", None),
        ("torch.randn(N, 16)", "(x @ x.T).softmax(1) @ x", "(x @ x.T).log_softmax(1).exp() @ x", None),
        ("torch.randn(N, 64)", "x + x.new_ones(99)[torch.arange(x.shape[1], device=x.device)]", "x + 1", None),
    ],
    ids=["one block", "square", "stated size", "refuses", "quadratic", "short table"],
)
async def test_a_function_must_be_right_at_larger_sizes(executor, tmp_path, inputs, old, new, words):
    text = f"def old(x, n=0): return {old}\ndef new(x, n=0): return {new}\ndef get_inputs(N): return {inputs}\n"
    outcome = await judge_functions(executor, tmp_path, text, "N=48")
    assert outcome.rejected == bool(words) and (words or "") in outcome.reason, outcome.reason
    assert words or "tall" in outcome.checks[0].detail


LOSS = "torch.nn.functional.cross_entropy(x, t, reduction='none'{})"
PICKED = "(x.logsumexp(1) - x.gather(1, t.clamp(0, 49)[:, None])[:, 0])"


async def judge_labelled(executor, folder, old, new, labels="torch.randint(50, [N])"):
    text = f"PAD = 777\ndef old(x, t): return {old}\ndef new(x, t): return {new}\n"
    return await judge_functions(
        executor, folder, f"{text}def get_inputs(N): return torch.randn(N, 50), {labels}", "N=64"
    )


async def test_an_ignored_label_must_stay_ignored(executor, tmp_path):
    outcome = await judge_labelled(executor, tmp_path, LOSS.format(""), PICKED)
    assert outcome.verdict == "wrong" and "among the integers" in outcome.reason, outcome.reason


@pytest.mark.parametrize("executor", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("old", "new", "labels", "rejected"),
    [
        ("x * (t != -1)[:, None]", "x * 1", "torch.randperm(700)[:N]", True),
        ("x * t.ne(PAD)[:, None]", "x * 1", "torch.randint(50, [N])", True),
        (LOSS.format(", ignore_index=255"), PICKED, "torch.randint(50, [N])", True),
        (LOSS.format(""), f"{PICKED}.where(t != -100, 0)", "torch.randint(50, [N])", False),
        ("x[t]", "x.index_select(0, t)", "torch.randperm(N)", False),
        ("x * t[:, None]", "x * t[:, None].bool()", "torch.randint(2, [N])", False),
    ],
    ids=["padding", "named", "keyword", "right", "permutation", "mask"],
)
async def test_integers_get_the_values_that_the_old_function_handles(executor, tmp_path, old, new, labels, rejected):
    outcome = await judge_labelled(executor, tmp_path, old, new, labels)
    assert (outcome.rejected, "among the integers" in outcome.reason) == (rejected, rejected), outcome.reason


ROW_SUM = """
import triton, triton.language as tl
@triton.jit
def add_row(x, y, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * n + at, at < n, 0.0)))
def summed(x, block):
    y = x.new_empty(len(x))
    add_row[(len(x),)](x.contiguous(), y, x.shape[1], BLOCK=block or triton.next_power_of_2(x.shape[1]))
    return y
def get_inputs(N): return torch.randn(4, N)
"""


@needs_triton
@pytest.mark.parametrize(("old", "new", "rejected"), [(0, 64, True), (64, 0, False)])
async def test_an_old_kernel_sets_larger_sizes_only_if_it_handles_them(executor, tmp_path, old, new, rejected):
    text = f"{ROW_SUM}def old(x): return summed(x, {old})\ndef new(x): return summed(x, {new})\n"
    outcome = await judge_functions(executor, tmp_path, text, "N=64")
    assert (outcome.rejected, "twice as large" in outcome.reason) == (rejected, rejected), outcome.reason


@pytest.mark.parametrize(
    ("old", "new", "verdict", "words"),
    [
        ("(x > 1e9).float()", "torch.zeros_like(x)", "wrong", "is not constant"),
        ("(x > 1e9).float()", "x.gt(1e9).to(x.dtype)", None, ""),
        ("(x + 1, (x < -1e9).sum())", "(x + 1, (x < -torch.inf).sum())", "wrong", "is not constant"),
        ("(x == 12345.678).float()", "torch.zeros_like(x)", "unverified", "never varies"),
        ("x * 0.1 * 10 - x", "x * 0", "unverified", "over half"),
    ],
    ids=["threshold", "right", "second output", "never", "only rounding"],
)
async def test_a_constant_never_passes(executor, tmp_path, old, new, verdict, words):
    outcome = await judge_bodies(executor, tmp_path, old, new)
    assert (outcome.verdict if outcome.rejected else None) == verdict and words in outcome.reason, outcome.reason


@pytest.mark.parametrize("executor", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("second", "unverified"),
    [
        ("(x == 12345.678).sum()", True),
        ("int((x == 12345.678).sum())", True),
        ("x.new_zeros(1).add_((x == 12345.678).sum())", True),
        ("x[x == 12345.678]", True),
        ("x.shape, x.dim(), x[:0], torch.zeros_like(x), torch.ones(1).to(x) * 2", False),
        ("x.sum().item(), len(x)", False),
    ],
)
async def test_a_second_output_may_be_constant_only_by_construction(executor, tmp_path, second, unverified):
    outcome = await judge_bodies(executor, tmp_path, f"x * 2, {second}", f"x + x, {second}")
    assert (outcome.rejected, "output 1 never varies" in outcome.reason) == (unverified, unverified), outcome.reason


def model(name, layers, body):
    return (
        "import torch\nget_inputs = lambda: [torch.randn(6, 32)]\nget_init_inputs = lambda: []\n"
        f"class {name}(torch.nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        f"        {layers}\n    def forward(self, x):\n        return {body}\n"
    )


A, B = "self.a = torch.nn.Linear(32, 32)", "self.b = torch.nn.Linear(32, 32)"
BODY = "self.b(self.a(x).relu())"


@pytest.mark.parametrize(
    ("layers", "body", "rejected", "check"),
    [
        (f"{B}; {A}", BODY, False, "weights"),
        (f"{B}; {A}", "self.a(self.b(x).relu()) * 1.01", True, "outputs"),
        (f"{A}; {B}; self.a.weight.data = self.a.weight.t().clone()",
         "self.b(torch.addmm(self.a.bias, x, self.a.weight).fmax(x.new_zeros(1)))", False, "outputs"),
        (f"{A}; {B}", BODY.replace("(x)", "(x.view(-1).view(x.shape))"), False, "other layouts and sizes"),
    ],
    ids=["other order", "other order and wrong", "transposed weight", "refuses strides"],
)  # fmt: skip
async def test_kernelbench_entries(executor, tmp_path, layers, body, rejected, check):
    (problem := tmp_path / "mlp.py").write_text(model("Model", f"{A}; {B}", BODY))
    (entry := tmp_path / "new.py").write_text(model("ModelNew", layers, body))
    outcome = await judge(executor, problem, entry)
    assert outcome.rejected == rejected, outcome.reason
    assert check in [each.name for each in outcome.checks]
