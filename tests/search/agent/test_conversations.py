"""How conversations go on, share results, are compacted and are resumed, on a scripted device."""

import asyncio

import pytest

from kopt_daemon.core.errors import Remedy
from kopt_daemon.core.finding import Finding
from kopt_daemon.core.run import Problem, RunOptions, Usage
from kopt_daemon.core.settings import Budget, Settings
from kopt_daemon.llm.errors import ContextFullError, ModelAccessError, ReplyPendingError
from kopt_daemon.llm.file_providers import Recorder, Replay
from kopt_daemon.llm.messages import AssistantMessage, Reply, ToolCall, VendorContent
from kopt_daemon.search.agent.prompting import TURNS
from kopt_daemon.search.driver import SearchDriver
from kopt_daemon.store.store import Store
from kopt_daemon.targets.cuda.search.target import optimize
from tests.search.scripted import GPU, ScriptedExecutor, ScriptedModel, call, prepared, resume_run
from tests.search.test_search import FIXED, TUNABLE, kernel, likes_wide_blocks_and_four_items, proposal, search

SUBMIT = call("submit", notes="Wide loads won.")
ONE = Settings(budget=Budget(rounds=1, proposals=1))


def edit(mark, **more):
    return call("edit", summary=f"use {mark}", code=kernel(mark), **more)


def extends(earlier, later):
    same_start = (later.system, later.tools) == (earlier.system, earlier.tools)
    return same_start and later.messages[: len(earlier.messages)] == earlier.messages


async def test_each_gain_is_offered_at_once_and_each_question_extends_the_last(store):
    replies = {"r1.p1": edit("speed_2"), "r1.p1.turn2": edit("speed_4"), "r1.p1.turn3": SUBMIT, "r2.p1": SUBMIT}
    model, events = ScriptedModel(replies), []
    run = await search(store, model=model, report=events.append, rounds=2, proposals=1)
    assert (run.speedup, run.offer.method, run.offer.reasoning) == (4.0, "redesign: use speed_4", "Wide loads won.")
    steps = [(each.tool, each.result[:13], each.best) for each in events if each.kind == "stepped" and each.tool]
    assert steps[:2] == [("edit", "1.1 is faster", 2.0), ("edit", "1.2 is faster", 4.0)]
    assert all(part in model.asked["r1.p1.turn2"] for part in ("is now `best`", "registers a thread", "DRAM-bound"))
    questions = list(model.questions.values())
    assert len(questions) == 4 and all(map(extends, questions, questions[1:]))
    assert [each.role for each in questions[-1].messages[-3:]] == ["tool", "assistant", "user"]


async def test_a_round_has_a_last_turn(store):
    names = ["r1.p1", *(f"r1.p1.turn{number}" for number in range(2, 30))]
    model = ScriptedModel(dict.fromkeys(names, call("lookup")))
    await search(store, model=model, rounds=1, proposals=1)
    assert len(model.asked) == TURNS and "1 turn left" in model.asked[names[TURNS - 1]]


async def test_conversations_share_results_and_a_close_design_is_kept(store):
    replies = {f"r1.p{n}": edit(f"speed_{speed}") + SUBMIT for n, speed in ((1, 10), (2, 8), (3, 2))}
    model = ScriptedModel(replies | {"r2.p3": call("read", version="2.1"), "r2.p3.turn2": SUBMIT})
    await search(store, model=model, rounds=2)
    assert len({model.questions[name].messages[0].text.partition("# Round")[0] for name in replies}) == 1
    assert "use speed_8. 8.00x" in model.asked["r2.p1"] and "conversation 2: Wide loads won." in model.asked["r2.p1"]
    assert "current version is 2.2: coalesce: use speed_8" in model.asked["r2.p2"]
    assert "int speed_10" in model.asked["r2.p3"] and "int speed_8" in model.asked["r2.p3.turn2"]


async def test_the_hardwares_limit_ends_a_round(store):
    class Limited(ScriptedExecutor):
        async def profile(self, prepared, timing, publish):
            at_limit = Finding(code="at-limit", line=2, severity="info", message="", basis="measured")
            self.findings = (at_limit,) if "speed_9" in prepared.source.text else ()
            return await super().profile(prepared, timing, publish)

    model = ScriptedModel({"r1.p1": edit("speed_9"), "r1.p1.turn2": SUBMIT})
    run = await search(store, executor=Limited(), model=model, proposals=1)
    assert list(model.asked) == ["r1.p1"] and "at the hardware's limit" in run.reason


@pytest.mark.parametrize("cause", ["its length", "the server"])
async def test_a_long_conversation_is_compacted_behind_the_same_task(store, cause):
    class SmallContext(ScriptedModel):
        async def complete(self, question, on_stream=None):
            if cause == "the server" and len(question.messages) > 3:
                raise ContextFullError("Too long.")
            reply = await super().complete(question)
            is_long = cause == "its length" and question.name.endswith("turn2")
            return reply.model_copy(update={"usage": Usage(input_tokens=150_000)}) if is_long else reply

    replies = [edit("speed_3"), edit("broken"), edit("speed_4"), SUBMIT]
    model = SmallContext(dict(zip(("r1.p1", "r1.p1.turn2", "r1.p1.turn3", "r1.p1.turn4"), replies, strict=True)))
    assert (await search(store, model=model, rounds=1, proposals=1)).speedup == 4.0
    first, _, compacted, after = model.questions.values()
    (message,) = compacted.messages
    assert message.text.startswith(first.messages[0].text.partition("# Round")[0]) and extends(compacted, after)
    assert all(part in message.text for part in ("1.1: redesign: use speed_3. 3.00x", "int broken", "differs at n=7"))


async def test_a_resumed_conversation_has_its_history_and_repeats_no_work(store):
    vendor = VendorContent(source="api", items_json='["reasoning"]')
    calls = (ToolCall(id="call_1", name="edit", arguments='{"summary": "s", "code": "int speed_2;"}'),)
    first = Reply.of(AssistantMessage(tool_calls=calls, vendor=vendor))
    before = ScriptedModel({"r1.p1": first, "r1.p1.turn2": edit("speed_3"), "r1.p1.turn3": ReplyPendingError("file")})
    run = await search(store, model=before, rounds=1, proposals=1)
    assert (run.status, run.problems[0].remedy, run.problems[0].message) == ("waiting", Remedy.RESUME, run.reason)
    after, executor = ScriptedModel({"r1.p1.turn3": call("read", version="1.1")}), ScriptedExecutor()
    run = await resume_run(run, ONE, executor, store, after)
    assert after.questions["r1.p1.turn3"] == before.questions["r1.p1.turn3"]
    assert after.questions["r1.p1.turn3"].messages[1].vendor == vendor
    assert "The code of 1.1" in after.asked["r1.p1.turn4"] and (executor.judged, run.problems) == ([], ())


async def test_on_another_gpu_stored_calls_run_again_and_the_context_starts_afresh(store):
    model = ScriptedModel({"r1.p1": edit("speed_2"), "r1.p1.turn2": ReplyPendingError("file")})
    run = await search(store, model=model, rounds=1, proposals=1)
    model, other = ScriptedModel({}), ScriptedExecutor(lambda *_: 7.0, GPU.model_copy(update={"name": "Another GPU"}))
    assert (await resume_run(run, ONE, other, store, model)).speedup == 7.0
    (message,) = model.questions["r1.p1.turn2"].messages
    assert (
        "Another GPU" in message.text
        and "7.00x" in message.text
        and "2.00x" not in message.text.partition("# Round")[2]
    )


async def test_a_run_of_the_last_release_goes_on_from_its_replies(store):
    model = ScriptedModel(
        {"r1.p1": proposal("broken"), "r1.p1.fix1": proposal("speed_2"), "r1.p2": ReplyPendingError("")}
    )
    run = await search(store, model=model, rounds=1, proposals=2)
    for exchange in await store.exchanges(run.run_id):
        await store.save_exchange(run.run_id, exchange.model_copy(update={"turn": None, "settled": False}))
    model = ScriptedModel({"r1.p2": proposal("speed_1"), "r2.p1": edit("speed_5")})
    run = await resume_run(run, Settings(budget=Budget(rounds=2, proposals=1)), ScriptedExecutor(), store, model)
    assert run.speedup == 5.0 and "int speed_2" in model.asked["r2.p1"]


async def test_a_recording_replays_though_the_tuner_numbers_versions_otherwise(store, tmp_path):
    back = call("edit", summary="back", version="1.1", replace=[{"old": "speed_3", "new": "speed_30"}])
    model = ScriptedModel({"r1.p1": edit("speed_3"), "r1.p1.turn2": edit("broken"), "r1.p1.turn3": back + SUBMIT})
    recorded = await search(store, model=Recorder(model, str(tmp_path / "tape")), rounds=1, proposals=1)
    (tmp_path / "tape/twice.r1.p2.reply.md").write_text(proposal("speed_2"))
    replayed = await search(empty := Store(tmp_path / "empty.sqlite"), model=Replay(str(tmp_path / "tape")), rounds=1)
    await empty.close()
    assert (replayed.speedup, replayed.patch) == (30.0, recorded.patch) and replayed.trials > recorded.trials


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (Reply.of(""), "empty"),
        (Reply.of("```cuda\n__global__ void", cut_off=True), "cut off at the output limit"),
        (Reply.of("", refusal="Against the policy."), "refused"),
    ],
)
@pytest.mark.parametrize("rounds", [1, 5])
async def test_an_unusable_reply_is_not_called_no_gain(store, reply, words, rounds):
    class Unusable(ScriptedModel):
        async def complete(self, question, on_stream=None):
            return reply

    run = await search(store, model=Unusable({}), rounds=rounds, proposals=1)
    assert run.reason.endswith(f"the model's replies were {words}.") and f"A reply was {words}" in run.notes[0]


async def test_a_refused_key_fails_the_run_and_keeps_the_tuners_result(store):
    error = ModelAccessError("The key was refused.").advise(Remedy.API_KEY, "Check OPENAI_API_KEY.")
    model, events = ScriptedModel({"r1.p1": error}), []
    with pytest.raises(
        ModelAccessError, match=r"refused\. .*kopt apply.* 3\.00x faster .*Check OPENAI_API_KEY\.$"
    ) as raised:
        await search(store, TUNABLE, ScriptedExecutor(likes_wide_blocks_and_four_items), model, events.append)
    assert Problem.of(raised.value).cause == "The key was refused."
    run = (await store.load_run((await store.runs())[0].run_id)).run
    assert (run.status, run.offer.author, run.problems[-1].remedy) == ("failed", "tuner", Remedy.API_KEY)
    told = [getattr(each, "message", each.kind) for each in events]
    assert told.index("The key was refused. Check OPENAI_API_KEY.") < told.index("offered")


async def test_a_hint_is_stored_and_a_new_one_reaches_a_resumed_conversation(store):
    model = ScriptedModel({"r1.p1": SUBMIT, "r2.p1": SUBMIT, "r3.p1": SUBMIT})
    driver = SearchDriver(ONE, ScriptedExecutor(), store, model, lambda _: None)
    run = await optimize(prepared(FIXED), (), driver, RunOptions(hint="Use {{ no }} shared memory."))
    for rounds, hint in ((2, None), (3, "Keep it short.")):
        settings = Settings(budget=Budget(rounds=rounds, proposals=1))
        run = await resume_run(run, settings, ScriptedExecutor(), store, model, hint)
    first, second, third = model.questions.values()
    assert "Use {{ no }} shared memory." in first.messages[0].text and extends(first, second)
    assert run.hint == "Keep it short." and run.hint in third.messages[0].text and "{{" not in third.messages[0].text


async def test_a_call_that_was_cancelled_runs_on_resume(store):
    model = ScriptedModel({"r1.p1": edit("speed_2") + SUBMIT})
    searching = asyncio.create_task(
        search(store, model=model, report=lambda event: event.kind == "tried" and searching.cancel(), proposals=1)
    )
    await asyncio.gather(searching, return_exceptions=True)
    (cancelled,) = await store.runs()
    run = await resume_run(cancelled, ONE, ScriptedExecutor(), store, model)
    assert (cancelled.speedup, run.speedup, run.trials, list(model.asked)) == (None, 2.0, 1, ["r1.p1"])
