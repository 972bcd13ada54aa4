"""The search's decisions, on a scripted device."""

import asyncio
import re

import pytest

from kopt_daemon.core.device import CPU
from kopt_daemon.core.errors import InputError, KilledError, UnavailableError
from kopt_daemon.core.finding import Finding
from kopt_daemon.core.run import Usage
from kopt_daemon.core.settings import Budget, ModelSettings, Settings
from kopt_daemon.core.shape import WeightedShape
from kopt_daemon.llm.errors import ReplyPendingError
from kopt_daemon.llm.file_providers import Manual
from kopt_daemon.llm.messages import Reply
from kopt_daemon.search.driver import SearchDriver
from kopt_daemon.search.journal import gain
from kopt_daemon.search.lessons import rank_methods
from kopt_daemon.store.knowledge import Knowledge
from kopt_daemon.targets.cuda.search.target import METHODS, TRAITS, find_traits, optimize
from kopt_daemon.workload.shapes import typical_launch
from tests.search.scripted import GPU, ScriptedExecutor, ScriptedModel, prepared, resume_run

TUNABLE = """\
__global__ void twice(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 2 * x[i];
}

void run(const float* x, float* y, int n) {
    twice<<<(n + 63) / 64, 64>>>(x, y, n);
}
"""
# Leaves the tuner nothing to turn, which keeps the model's tests quick.
FIXED = """\
// kopt: keep the sign of zero
__global__ void __launch_bounds__(1) twice(const float* x, float* y, int n) {
    y[blockIdx.x] = 2 * x[blockIdx.x];
}

void run(const float* x, float* y, int n) {
    twice<<<n, 1>>>(x, y, n);
}
"""


def kernel(mark):
    return f"__global__ void __launch_bounds__(1) twice(const float* x, float* y, int n) {{\n    int {mark} = 0;\n}}"


def proposal(mark, above=""):
    return f"Method: use {mark}\n```cuda\n{above}{kernel(mark)}\n```"


def likes_wide_blocks_and_four_items(text, _options):
    return (2.0 if re.search(r", 256>>>|= 256;", text) else 1.0) * (1.5 if "kItemsPerThread = 4" in text else 1.0)


async def search(store, text=FIXED, executor=None, model=None, report=lambda _: None, llm=None, **budget):
    settings = Settings(budget=Budget(**budget), llm=llm or ModelSettings())
    return await optimize(
        prepared(text), (), SearchDriver(settings, executor or ScriptedExecutor(), store, model, report)
    )


async def test_the_tuner_combines_knobs_and_offers_the_smallest_diff_after_the_whole_gate(store):
    executor = ScriptedExecutor(likes_wide_blocks_and_four_items)
    run = await search(store, TUNABLE, executor)
    assert (run.status, run.verdict, run.speedup, run.offer.method) == (
        "done",
        "faster",
        3.0,
        "block 256, coarsened x4",
    )
    assert [text for text, options in executor.judged if options.sanitizer] == [run.offer.changes[0].after]
    screened = [text for text, options in executor.judged if options.screening]
    assert len(screened) == len(set(screened)) == run.trials


@pytest.mark.parametrize(
    "script",
    [
        lambda *_: 1.04,
        lambda _, options: 2.0 if options.screening else 1.0,
        lambda _, o: 2.0 if o.screening else "race",
    ],
    ids=["a few percent", "a lucky first look", "wrong in full"],
)
async def test_nothing_is_claimed_on(script, store):
    run = await search(store, TUNABLE, ScriptedExecutor(script))
    assert (run.verdict, run.speedup, run.patch) == ("same", None, None)
    assert "Nothing faster found" in run.reason


async def test_a_finalist_that_fails_gives_way_to_one_without_its_knob(store):
    def script(text, options):
        wrong = "kItemsPerThread" in text and not options.screening
        return "drops the tail" if wrong else likes_wide_blocks_and_four_items(text, options)

    run = await search(store, TUNABLE, ScriptedExecutor(script))
    assert (run.speedup, run.offer.method) == (2.0, "block 256")


async def test_a_similar_kernel_reaches_the_same_gain_sooner(store):
    async def trials_needed(text):
        run = await search(store, text, ScriptedExecutor(likes_wide_blocks_and_four_items))
        return next(version.number for version in await store.versions(run.run_id) if gain(version) == 3.0)

    assert await trials_needed(TUNABLE) > 3
    assert await trials_needed(TUNABLE.replace("twice", "thrice").replace("2 *", "3 *")) == 1


async def test_a_known_winner_is_tried_first_and_verified_again(store):
    await search(store, model=ScriptedModel({"r1.p1": proposal("speed_3")}))
    again = await search(store, FIXED + "// The file has grown.\n")
    assert (again.speedup, again.offer.version, again.offer.author) == (3.0, 1, "model")
    assert again.offer.changes[0].after.endswith("// The file has grown.\n")
    assert (await search(store, executor=ScriptedExecutor(lambda *_: "wrong today"))).offer is None


async def test_lessons_can_be_searched_and_forgotten(store):
    await search(store, model=ScriptedModel({"r1.p1": proposal("speed_3"), "r1.p2": proposal("broken")}))
    knowledge = Knowledge(store)
    (won,), (lost,) = await knowledge.search("TWICE faster"), await knowledge.search("wrong")
    assert "+    int speed_3" in won.diff
    with pytest.raises(InputError, match="no lesson nope"):
        await knowledge.forget([won.lesson_id, "nope"])
    await knowledge.forget([lost.lesson_id])
    assert await knowledge.search() == (won,)


async def test_rounds_build_on_the_best_and_offer_each_gain(store):
    events = []
    model = ScriptedModel({"r1.p1": proposal("speed_2"), "r1.p2": proposal("speed_1"), "r2.p1": proposal("speed_5")})
    run = await search(store, model=model, report=events.append, llm=ModelSettings(input_price=2, output_price=10))
    assert [event.offer.outcome.speedup for event in events if event.kind == "offered"] == [2.0, 5.0]
    assert "no recorded reply is left" in run.reason
    assert (run.usage.input_tokens, run.usage.cost) == (3000, pytest.approx(0.009))
    for expected in (
        "the sign of zero",
        "twice<<<n, 1>>>(x, y, n);\n}\n```",
        "Scripted GPU",
        "DRAM-bound",
        "x: f32[n]",
        "100.0 µs",
    ):
        assert expected in model.asked["r1.p1"]
    assert "int speed_2" in model.asked["r2.p2"] and "DRAM-bound" in model.asked["r2.p1"]
    assert "use speed_1. 1.00x" in model.asked["r2.p1"]


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (proposal("typo"), '"typo" is undefined\nLine 3 is: int typo = 0;'),
        (proposal("endless"), "did not finish"),
        (proposal("broken"), "differs at n=7"),
        (proposal("speed_9_nvcc_no"), "nvcc refuses"),
        ("Use shared memory.", "holds no code"),
    ],
)
async def test_a_rejected_proposal_is_repaired_from_the_reason(store, reply, problem):
    model = ScriptedModel({"r1.p1": reply, "r1.p1.fix1": proposal("speed_2")})
    assert (await search(store, model=model, rounds=1)).speedup == 2.0
    assert problem in model.asked["r1.p1.fix1"]


async def test_repairs_are_bounded_and_no_method_is_tried_twice_on_a_version(store):
    names = [f"r{number}.p1{fix}" for number in (1, 2, 3) for fix in ("", ".fix1", ".fix2", ".fix3")]
    model = ScriptedModel(dict.fromkeys(names, proposal("broken")))
    run = await search(store, model=model, proposals=1)
    assert list(model.asked) == ["r1.p1", "r1.p1.fix1", "r1.p1.fix2", "r2.p1", "r2.p1.fix1", "r2.p1.fix2"]
    assert len({exchange.method for exchange in await store.exchanges(run.run_id)}) == 2
    assert "2 rounds in a row brought no gain" in run.reason


async def test_declared_parameters_are_tuned_and_their_comments_dropped(store):
    reply = proposal("uses", "// kopt: tune kDepth in 3, 5, 7\nconstexpr int kDepth = 3;\n").replace("= 0", "= kDepth")
    executor = ScriptedExecutor(lambda text, _: 4.0 if "kDepth = 5" in text else 2.0)
    run = await search(store, executor=executor, model=ScriptedModel({"r1.p1": reply}))
    assert (run.speedup, run.offer.author) == (4.0, "model")
    assert "tune" not in run.patch


async def test_a_proposal_keeps_the_comments_beside_its_constants(store):
    reply = proposal("speed_2", "constexpr int kDepth = 3;  // Stages in flight.\n").replace("= 0", "= kDepth")
    run = await search(store, model=ScriptedModel({"r1.p1": reply}))
    assert "+constexpr int kDepth = 3;  // Stages in flight.\n" in run.patch


async def test_a_race_in_every_variant_of_a_proposal_is_sent_for_repair_at_once(store):
    def script(text, options):
        depth = re.search(r"kDepth = (\d)", text)
        return "a race" if depth and options.sanitizer else float(depth[1]) if depth else 2.0

    reply = proposal("uses", "// kopt: tune kDepth in 3, 4, 5, 6, 7, 8\nconstexpr int kDepth = 3;\n")
    model = ScriptedModel({"r1.p1": reply.replace("= 0", "= kDepth"), "r1.p1.fix1": proposal("mended")})
    executor = ScriptedExecutor(script)
    assert (await search(store, executor=executor, model=model, rounds=1)).speedup == 2.0
    assert "a race" in model.asked["r1.p1.fix1"]
    assert sum(options.sanitizer and "kDepth" in text for text, options in executor.judged) == 2


@pytest.mark.parametrize(
    ("budget", "reason", "asked"),
    [({"rounds": 2}, "2 rounds", 2), ({"tokens": 1000}, "1,000 tokens", 1), ({"cost": 0.0015}, "cost budget", 2),
     ({"seconds": 0}, "0 s", 0)],
)  # fmt: skip
async def test_a_spent_budget_is_named(store, budget, reason, asked):
    model = ScriptedModel({f"r{number}.p1": proposal(f"speed_{number + 1}") for number in range(1, 6)})
    run = await search(store, model=model, llm=ModelSettings(input_price=1), proposals=1, **budget)
    assert reason in run.reason
    assert len(model.asked) == asked


async def test_a_cost_budget_needs_prices(store):
    with pytest.raises(InputError, match="prices"):
        await search(store, cost=1)


async def test_no_model_is_asked_about_a_kernel_at_the_limit(store):
    finding = Finding(code="at-limit", line=2, severity="info", message="", basis="measured")
    model = ScriptedModel({})
    run = await search(store, executor=ScriptedExecutor(findings=(finding,)), model=model)
    assert "at the hardware's limit" in run.reason
    assert not model.asked


async def test_the_tuners_result_survives_a_failing_model(store):
    model = ScriptedModel({"r1.p1": UnavailableError("The quota is spent.")})
    run = await search(store, TUNABLE, ScriptedExecutor(likes_wide_blocks_and_four_items), model)
    assert (run.status, run.speedup) == ("done", 3.0)
    assert "The quota is spent." in run.notes[0]


async def test_a_broken_device_fails_the_run_with_its_own_error(store):
    def script(*_):
        raise UnavailableError("The GPU fell off the bus.")

    with pytest.raises(UnavailableError, match="fell off"):
        await search(store, TUNABLE, ScriptedExecutor(script))
    assert [run.status for run in await store.runs()] == ["failed"]


async def test_a_cancelled_run_resumes_without_paying_again(store):
    model, executor = ScriptedModel({"r1.p1": proposal("speed_2"), "r2.p1": proposal("speed_3")}), ScriptedExecutor()
    task = asyncio.create_task(
        search(store, FIXED, executor, model, lambda event: event.kind == "tried" and task.cancel(), proposals=1)
    )
    with pytest.raises(asyncio.CancelledError):
        await task
    (cancelled,) = await store.runs()
    assert cancelled.status == "cancelled"
    run = await resume_run(cancelled, Settings(budget=Budget(rounds=2)), executor, store, model)
    assert (run.status, run.speedup, run.trials, run.usage.input_tokens) == ("done", 3.0, 2, 2000)


async def test_a_cancelled_run_keeps_every_trial_that_it_counts(store):
    def cancel_at_the_third(_text, _options):
        if len(executor.judged) == 3:
            asyncio.get_running_loop().call_soon(searching.cancel)
        return 1.0

    executor = ScriptedExecutor(cancel_at_the_third)
    searching = asyncio.create_task(search(store, TUNABLE, executor))
    await asyncio.gather(searching, return_exceptions=True)
    (run,) = await store.runs()
    assert (run.status, len(await store.versions(run.run_id))) == ("cancelled", run.trials + 1)


async def test_a_run_that_moves_to_another_gpu_is_judged_again(store):
    model = ScriptedModel({"r1.p1": proposal("speed_2")})
    run = await search(store, model=model, rounds=1, proposals=1)
    other = ScriptedExecutor(lambda *_: 0.5, GPU.model_copy(update={"name": "Another GPU"}))
    run = await resume_run(run, Settings(budget=Budget(rounds=1)), other, store, model)
    assert (run.verdict, run.patch, run.device.name) == ("same", None, "Another GPU")


@pytest.mark.parametrize(("given", "timed"), [(None, 4096), (777, 777)])
async def test_a_gpu_chooses_again_a_shape_that_the_cpu_device_chose(store, given, timed):
    original, settings = prepared(TUNABLE), Settings()
    shape = {"n": given} if given else typical_launch(original.builds[0], CPU).shape
    cpu, gpu = ScriptedExecutor(facts=CPU), ScriptedExecutor()
    run = await optimize(
        original, (WeightedShape(shape=shape),), SearchDriver(settings, cpu, store, None, lambda _: None)
    )
    await resume_run(run, settings, gpu, store, None)
    assert {options.shapes[0].shape["n"] for _, options in gpu.judged} == {timed}
    assert (await store.load_run(run.run_id)).shapes[0].shape == {"n": timed}


async def test_an_untimed_proposal_does_not_replace_a_timed_offer(store):
    class UntimedProposals(ScriptedExecutor):
        async def judge(self, original, candidate, options):
            outcome = await super().judge(original, candidate, options)
            untimed = {"verdict": "correct", "speedup": None} if "untimed" in candidate.source.text else {}
            return outcome.model_copy(update=untimed)

    reply = proposal("untimed").replace("__launch_bounds__(1) ", "")
    executor, model = UntimedProposals(likes_wide_blocks_and_four_items), ScriptedModel({"r1.p1": reply})
    run = await search(store, TUNABLE, executor, model, rounds=1, proposals=1)
    assert any("untimed" in text for text, _ in executor.judged)
    assert (run.offer.author, run.speedup) == ("tuner", 3.0)


async def test_a_manual_run_waits_for_its_replies(store, tmp_path):
    manual, settings = Manual(str(tmp_path / "chat")), Settings(budget=Budget(rounds=1))
    run = await search(store, model=manual, rounds=1, proposals=2)
    assert run.status == "waiting" and run.reason.startswith("The search waits") and "Nothing" not in run.reason
    assert str(tmp_path / "chat" / "twice.r1.p2.reply.md") in run.reason
    assert "__global__" in (tmp_path / "chat" / "twice.r1.p1.prompt.md").read_text()
    (tmp_path / "chat" / "twice.r1.p1.reply.md").write_text(proposal("speed_4"))
    (tmp_path / "chat" / "twice.r1.p2.reply.md").write_text("")
    run = await resume_run(run, settings, ScriptedExecutor(), store, manual)
    assert (run.status, run.speedup) == ("done", 4.0)


async def test_a_resumed_round_takes_up_its_questions_and_not_their_repairs(store):
    first = {"r1.p1": proposal("broken"), "r1.p1.fix1": ReplyPendingError("reply.md"), "r1.p2": proposal("speed_2")}
    run = await search(store, model=ScriptedModel(first), rounds=1, proposals=2)
    assert run.status == "waiting"
    model = ScriptedModel({"r1.p1.fix1": proposal("speed_4")})
    run = await resume_run(run, Settings(budget=Budget(rounds=1)), ScriptedExecutor(), store, model)
    assert (run.speedup, list(model.asked)) == (4.0, ["r1.p1.fix1"])


def test_the_catalogue_names_only_traits_that_exist():
    assert {trait for method in METHODS for trait in (*method.traits, *method.needs, *method.unless)} <= TRAITS


def test_a_loops_step_is_no_reduction():
    loop = "for (int i = first; i < n; i += gridDim.x) { %s }"
    assert "reduction" not in find_traits(loop % "y[i] = x[i];") and "reduction" in find_traits(loop % "s += x[i];")


def test_methods_follow_the_findings_and_the_architecture():
    def names(arch, *codes):
        findings = [Finding(code=code, line=1, severity="warning", message="", basis="measured") for code in codes]
        return [
            method.name for method in rank_methods(METHODS, {"shared-memory", "dot-products"}, arch, None, findings, ())
        ]

    assert names("sm_90", "bank-conflict")[:2] == ["redesign", "bank-conflicts"]
    assert set(names("sm_90")) - set(names("sm_75")) == {"async-copies"}


async def test_an_endless_reply_is_refused_and_not_stored(store):
    run = await search(store, model=ScriptedModel({"r1.p1": "x" * 1_000_001}), proposals=1)
    assert "limit of 1,000,000 characters" in run.model_dump_json()
    assert [exchange.reply for exchange in await store.exchanges(run.run_id)] == [None]


def killing(executor, step, times, victim):
    """Has one step of the executor lose its process so many times, whenever it works on `victim`."""
    job, left = getattr(executor, step), iter(range(times))

    async def killed(original, candidate, *rest):
        if victim in str(candidate) and next(left, None) is not None:
            raise KilledError("A process of kopt's was killed.")
        return await job(original, candidate, *rest)

    setattr(executor, step, killed)
    return executor


@pytest.mark.parametrize("step", ["prepare_candidate", "judge", "breaks_build"])
async def test_a_trial_whose_process_was_killed_is_tried_again(store, step):
    model = ScriptedModel({"r1.p1": proposal("speed_2")})
    run = await search(store, executor=killing(ScriptedExecutor(), step, 1, "speed_2"), model=model, rounds=1)
    assert (run.speedup, run.trials, run.notes) == (2.0, 1, ())


async def test_endless_kills_blame_neither_proposal_nor_method_and_resume_tries_again(store):
    model = ScriptedModel({"r1.p1": proposal("speed_5"), "r1.p2": proposal("speed_2")})
    run = await search(store, executor=killing(ScriptedExecutor(), "judge", 99, "speed_5"), model=model, rounds=1)
    assert (run.speedup, run.trials) == (2.0, 1)
    assert "kopt resume" in run.notes[0]
    assert "r1.p1.fix1" not in model.asked
    assert [lesson.verdict for lesson in await Knowledge(store).search()] == ["faster"]
    settings = Settings(budget=Budget(rounds=1))
    run = await resume_run(run, settings, ScriptedExecutor(), store, ScriptedModel({}))
    assert (run.speedup, run.notes) == (5.0, ())


async def test_a_tuner_that_lost_a_trial_to_kills_runs_again_on_resume(store):
    executor = ScriptedExecutor(likes_wide_blocks_and_four_items)
    run = await search(store, TUNABLE, killing(executor, "prepare_candidate", 99, "kItemsPerThread"))
    assert not any(version.outcome.rejected for version in (await store.versions(run.run_id))[1:])
    run = await resume_run(run, Settings(), ScriptedExecutor(executor.script), store, None)
    assert run.speedup == 3.0


async def test_a_refusal_is_told_and_not_sent_for_repair(store):
    model = ScriptedModel({"r1.p1": Reply.of("", Usage(input_tokens=5), refusal="Against the policy.")})
    run = await search(store, model=model, rounds=1, proposals=1)
    assert (list(model.asked), run.usage.input_tokens) == (["r1.p1"], 5)
    assert "Against the policy." in run.notes[0]


async def test_the_limit_of_one_gpu_does_not_end_the_search_on_another(store):
    finding = Finding(code="at-limit", line=2, severity="info", message="", basis="measured")
    model = ScriptedModel({"r1.p1": proposal("speed_2")})
    run = await search(store, executor=ScriptedExecutor(findings=(finding,)), model=model)
    other = ScriptedExecutor(facts=GPU.model_copy(update={"name": "Another GPU"}))
    assert (await resume_run(run, Settings(), other, store, model)).speedup == 2.0


async def test_a_gain_counts_for_its_round_though_the_run_waited_in_between(store):
    replies = {"r1.p1": proposal("speed_2"), "r1.p2": ReplyPendingError("r1.p2.reply.md")}
    run = await search(store, model=ScriptedModel(replies), proposals=2)
    model = ScriptedModel({"r1.p2": "", "r2.p1": proposal("speed_1"), "r3.p1": proposal("speed_3")})
    assert (await resume_run(run, Settings(), ScriptedExecutor(), store, model)).speedup == 3.0


async def test_no_model_is_asked_for_code_that_would_run_unconfined(store):
    executor = ScriptedExecutor()
    executor.facts = executor.facts.model_copy(update={"unconfined": ("your files stay readable",)})
    with pytest.raises(UnavailableError, match="your files stay readable"):
        await search(store, executor=executor, model=Manual(str(store.database.path.parent)))
    assert not list(store.database.path.parent.glob("*.prompt.md"))
    assert (await search(store, executor=executor)).status == "done"


async def test_a_slow_profile_leaves_the_search_its_time(store, monkeypatch):
    class Stuck(ScriptedExecutor):
        async def profile(self, prepared, timing, publish):
            await asyncio.Event().wait()

    monkeypatch.setattr("kopt_daemon.targets.cuda.search.target._PROFILE_SECONDS", 0)
    model = ScriptedModel({"r1.p1": proposal("speed_2")})
    run = await search(store, FIXED, Stuck(), model, rounds=1, proposals=1, seconds=4)
    assert run.speedup == 2 and any("Nsight Compute was stopped" in each for each in run.notes)
