"""What drafting does on systems and with replies that the command's tests cannot arrange."""

import asyncio
import re
import sys

import pytest

from kopt_daemon.core.element import Element
from kopt_daemon.core.errors import KilledError, UnavailableError
from kopt_daemon.core.outcome import Check, Outcome
from kopt_daemon.core.run import Usage
from kopt_daemon.core.settings import Budget, Settings
from kopt_daemon.core.source import Source
from kopt_daemon.core.task import Task
from kopt_daemon.llm.messages import Reply
from kopt_daemon.search.drafts.builtin import built_in_operators
from kopt_daemon.search.drafts.first_draft import first_draft
from kopt_daemon.targets.local import LocalExecutors

SOFTMAX = built_in_operators()["softmax"].kernel({"x": Element.F16, "y": Element.F16})
REFERENCE = "```python\ndef reference(x):\n    return x.softmax(-1)\n```"


class Model:
    def __init__(self, *replies):
        self.replies, self.prompts = list(replies), []

    async def complete(self, question, _on_stream):
        self.prompts.append(question.messages[-1].text)
        reply = self.replies.pop(0) if self.replies else None
        return Reply.of(reply, Usage(output_tokens=10)) if isinstance(reply, str) else reply


class Unconfined:
    """Builds for real, and answers as the gate does on a system with no Landlock."""

    def __init__(self, executor):
        self.prepare, self.facts, self.references = executor.prepare, executor.facts, []

    async def judge(self, original, _candidate, _options):
        self.references.append(original.builds[0].plan.reference)
        gap = Check(name="isolation", status="not run", detail="your files stay readable")
        return Outcome(verdict="correct", reason="It matches.", checks=(gap,))


@pytest.fixture
async def device():
    executors = LocalExecutors()
    yield Unconfined(await executors.get("cpu"))
    await executors.close()


@pytest.fixture
def draft(device, tmp_path):
    async def devices(_settings):
        return device

    async def run(operator, model, settings=None, **fields):
        task = Task(operator=operator, path=str(tmp_path / f"{operator}.cu"), **fields)
        return await first_draft(task, settings or Settings(), devices, model, lambda _: None)

    return run


async def test_without_torch_only_kopts_own_kernels_start_and_say_so(draft, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    model = Model()
    written = await draft("softmax", model)
    assert (written.author, written.reference, "kopt: reference" in written.text) == ("kopt", None, False)
    assert "not checked against a reference" in written.notes[-1]
    with pytest.raises(UnavailableError, match="needs PyTorch"):
        await draft("rows", model, description="softmax")
    assert model.prompts == []


async def test_an_unconfined_system_waits_for_the_user_and_pays_for_no_reply_twice(draft, device):
    pytest.importorskip("torch")
    model = Model(REFERENCE, f"```cuda\n{SOFTMAX.replace('softmax', 'rows')}```")
    with pytest.raises(UnavailableError, match=r"(?s)--trust-reference.*x\.softmax"):
        await draft("rows", model, description="softmax")
    assert device.references == [None]
    written = await draft("rows", model, description="softmax", trust_reference=True)
    assert device.references[-1].endswith(":reference")
    assert (len(model.prompts), [each.usage.output_tokens for each in written.exchanges]) == (2, [10, 10])


async def test_a_launch_cannot_narrow_a_built_in_operators_shapes(draft):
    pytest.importorskip("torch")
    narrowed = SOFTMAX.replace("    const int threads", "    if (N % 8 != 0) return;\n    const int threads")
    model = Model(f"```cuda\n{narrowed}```", f"```cuda\n{SOFTMAX}```")
    assert (await draft("softmax", model)).author == "model"
    assert "It must run at every shape" in model.prompts[1]


@pytest.mark.parametrize(
    ("operator", "description", "signature", "unmet"),
    [
        ("softmax", "按行计算数值稳定的 softmax", "y = softmax(x, dim=-1)", ""),
        ("softmax", "A numerically stable softmax over each row, in fp16.", "", ""),
        ("layernorm", "写一个bf16的layernorm", "", ""),
        ("gemm", "Row-major matrix multiplication", "C = A @ B", ""),
        ("softmax", "causal softmax over columns with temperature 0.5", "", "causal columns temperature 0.5"),
        ("softmax", "按列 softmax", "", "按列"),
        ("softmax", "", "y = softmax(x, dim=0)", "(x dim=0)"),
        ("softmax", "log-softmax", "", "log-"),
        ("layernorm", "LayerNorm with eps=1e-6", "", "eps=1e-6"),
        ("gemm", "", "C = A @ B.T", "t"),
        ("gemm", "", "C = A @ B + C", "+ c"),
    ],
)
def test_a_built_in_operator_meets_only_a_task_that_restates_it(operator, description, signature, unmet):
    task = Task(operator=operator, path="k.cu", description=description, signature=signature)
    assert built_in_operators()[operator].unmet(task) == unmet


async def test_a_variant_of_a_built_in_operator_is_the_models_to_write_or_is_refused(draft):
    pytest.importorskip("torch")
    task = {"description": "causal softmax", "trust_reference": True}
    with pytest.raises(UnavailableError, match="rest of the task: `causal`"):
        await draft("softmax", None, **task)
    assert (await draft("softmax", Model(REFERENCE), **task)).status == "failed"
    written = await draft("softmax", Model(REFERENCE, f"```cuda\n{SOFTMAX}```"), **task)
    assert (written.author, written.reference.author) == ("model", "model")
    seed = Source(path=written.reference.path.replace("_reference.py", "_seed.cu"), text=SOFTMAX)
    assert (await draft("softmax", None, seed=seed, **task)).reference is None


async def test_a_killed_check_is_not_the_models_to_repair(draft, device, monkeypatch):
    async def killed(*_):
        raise KilledError("The runner was killed.")

    pytest.importorskip("torch")
    model = Model(f"```cuda\n{SOFTMAX}```")
    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(device, "judge", killed)
        await draft("softmax", model)
    assert ((await draft("softmax", model)).author, len(model.prompts)) == ("model", 1)


async def test_the_time_budget_ends_a_question_that_is_under_way(draft):
    class Silent:
        async def complete(self, *_):
            await asyncio.Event().wait()

    pytest.importorskip("torch")
    with pytest.raises(UnavailableError, match=r"budget of 0\.2 s"):
        await asyncio.wait_for(draft("softmax", Silent(), Settings(budget=Budget(seconds=0.2))), 20)


async def test_a_refusal_is_told(draft):
    pytest.importorskip("torch")
    written = await draft("rows", Model(Reply.of("", refusal="Against the policy.")), description="softmax")
    assert (written.status, "Against the policy" in written.reason) == ("failed", True)


async def test_a_reference_is_repaired_as_python_and_found_before_its_test(draft):
    pytest.importorskip("torch")
    tested = f"{REFERENCE}\n```python\ndef test():\n    reference(x)\n```"
    model = Model(REFERENCE.replace("(x):", "(x)"), tested)
    await draft("rows", model, description="softmax")
    assert "```python\ndef reference(x)\n" in model.prompts[1]
    assert "# The truth" in model.prompts[2]


async def test_a_seeds_copy_finds_its_setup_function(draft, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "inputs.py").write_text("def make(B, N):\n    return {}\n")
    text = SOFTMAX.replace("__global__", "// kopt: setup inputs.py:make\n__global__")
    written = await draft("rows", None, seed=Source(path=str(tmp_path / "src" / "seed.cu"), text=text))
    assert re.findall("kopt: setup.*", written.text) == ["kopt: setup src/inputs.py:make"]


async def test_no_draft_is_asked_for_that_would_run_unconfined(draft, device):
    device.facts, model = device.facts.model_copy(update={"unconfined": ("your files stay readable",)}), Model()
    with pytest.raises(UnavailableError, match="your files stay readable"):
        await draft("rows", model, description="softmax")
    assert model.prompts == []
