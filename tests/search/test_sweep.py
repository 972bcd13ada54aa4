"""A sweep covers exactly the declared space, on a scripted device."""

import re

import pytest

from kopt_daemon.core.errors import InputError, KilledError
from kopt_daemon.core.run import RunOptions, Sweep
from kopt_daemon.core.settings import Budget, Settings
from kopt_daemon.search.driver import SearchDriver
from kopt_daemon.targets.cuda.search.target import optimize
from tests.search.scripted import ScriptedExecutor, prepared, resume_run

PLAIN = """\
#define BLOCK 64
constexpr int kSteps = 1;
__global__ void twice(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    for (int step = 0; step < kSteps; ++step) if (i < n) y[i] = 2 * x[i];
}
void run(const float* x, float* y, int n) { twice<<<(n + BLOCK - 1) / BLOCK, BLOCK>>>(x, y, n); }
"""
DECLARED = PLAIN.replace("__global__", "// kopt: tune BLOCK in 64, 128, 256; kSteps in 1, 2\n__global__")


def values(text):
    return int(re.search(r"BLOCK (\d+)", text)[1]), int(re.search(r"kSteps = (\d+)", text)[1])


def likes_wide_blocks(text, _options):
    block, steps = values(text)
    return block / 64 / steps**0.5


async def sweep(store, executor, text=DECLARED, seconds=None, **asked):
    settings, options = Settings(budget=Budget(seconds=seconds)), RunOptions(sweep=Sweep(**asked))
    return await optimize(prepared(text), (), SearchDriver(settings, executor, store, None, lambda _: None), options)


async def test_each_combination_is_screened_once_and_the_best_goes_through_the_gate(store):
    executor = ScriptedExecutor(likes_wide_blocks)
    run = await sweep(store, executor)
    screened = sorted(values(text) for text, options in executor.judged if options.screening)
    assert screened == [(64, 1), (64, 2), (128, 1), (128, 2), (256, 1), (256, 2)]
    assert [values(text) for text, options in executor.judged if not options.screening] == [(256, 1)]
    rows = run.sweep.combinations
    assert (len(rows), rows[0].params, rows[0].screening) == (6, {"BLOCK": "256", "kSteps": "1"}, False)
    assert run.offer.changes[0].after == DECLARED.replace("BLOCK 64", "BLOCK 256")


async def test_a_winner_that_fails_the_whole_gate_is_listed_as_wrong(store):
    def script(text, options):
        return "a race" if values(text) == (256, 1) and not options.screening else likes_wide_blocks(text, options)

    run = await sweep(store, ScriptedExecutor(script))
    assert values(run.offer.changes[0].after) == (256, 2)
    assert [(row.params["BLOCK"], row.reason) for row in run.sweep.combinations if row.verdict == "wrong"] == [
        ("256", "a race")
    ]


async def test_flags_replace_annotated_values_and_narrow_the_space(store):
    executor = ScriptedExecutor(likes_wide_blocks)
    await sweep(store, executor, space={"BLOCK": ("32", "512")}, where=("BLOCK * kSteps <= 512",))
    assert executor.judged[0][0] == DECLARED
    assert {values(text) for text, _ in executor.judged[1:]} == {(32, 1), (32, 2), (512, 1)}


async def test_a_kill_during_the_warm_up_costs_nothing(store):
    def script(text, options):
        if text == DECLARED:
            raise KilledError("killed")
        return likes_wide_blocks(text, options)

    assert values((await sweep(store, ScriptedExecutor(script))).offer.changes[0].after) == (256, 1)


async def test_a_sweep_that_ran_out_of_time_says_so_and_can_be_resumed(store):
    run = await sweep(store, ScriptedExecutor(likes_wide_blocks), seconds=0)
    assert {row.verdict for row in run.sweep.combinations} == {None}
    assert "time budget" in run.reason
    run = await resume_run(run, Settings(), ScriptedExecutor(likes_wide_blocks), store, None)
    assert (run.speedup, run.trials) == (4.0, 5)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({}, "declares nothing to sweep"),
        ({"space": {"TILE": ("8",)}}, "no place where `TILE` gets its value"),
        ({"space": {"BLOCK": ("8",)}, "where": ("TILE > 1",)}, "`TILE`, which is not swept"),
        ({"space": {"BLOCK": ("wide",)}, "where": ("BLOCK > 1",)}, "is no number"),
        ({"space": {"BLOCK": ("8",)}, "where": ("BLOCK > 8",)}, "No combination satisfies"),
        ({"space": dict.fromkeys(("BLOCK", "kSteps"), tuple(map(str, range(50))))}, "2,500 combinations"),
    ],
)
async def test_a_bad_space_is_refused_before_a_run_begins(store, asked, message):
    with pytest.raises(InputError, match=message):
        await sweep(store, ScriptedExecutor(), PLAIN, **asked)
    assert not await store.runs()


TWO_INSTANCES = """\
#define BLOCK 64
constexpr int kSteps = 1;
// kopt: tune BLOCK in 64, 128, 256, 512
template <class T> __global__ void twice(const T* x, T* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 2 * x[i];
}
void run(const float* x, float* y, int n) { twice<<<(n + BLOCK - 1) / BLOCK, BLOCK>>>(x, y, n); }
void run(const int* x, int* y, int n) { twice<<<(n + BLOCK - 1) / BLOCK, BLOCK>>>(x, y, n); }
"""


class CountsBuilds(ScriptedExecutor):
    """A block of 128 is the fastest in the timed instance, and wrong in the other."""

    def __init__(self):
        super().__init__(lambda text, _: {128: 3.0, 256: 2.0}.get(values(text)[0], 1.0))
        self.with_both = []

    async def prepare_candidate(self, original, text, others=()):
        built = await super().prepare_candidate(original, text, others)
        return built.model_copy(update={"builds": (*built.builds, *original.builds[1:])})

    async def judge(self, original, candidate, options):
        outcome, block = await super().judge(original, candidate, options), values(candidate.source.text)[0]
        assert len(original.builds) == len(candidate.builds)
        self.with_both += [(block, options.screening)] * (len(candidate.builds) == 2)
        is_wrong = block == 128 and len(candidate.builds) == 2
        return outcome.model_copy(update={"verdict": "wrong", "speedup": None}) if is_wrong else outcome


async def test_only_a_variant_that_takes_the_lead_is_screened_in_every_instance(store):
    run = await sweep(store, executor := CountsBuilds(), TWO_INSTANCES)
    assert sorted(executor.with_both) == [(128, True), (256, False), (256, True)]
    assert values(run.offer.changes[0].after)[0] == 256
    assert [row.params["BLOCK"] for row in run.sweep.combinations if row.verdict == "wrong"] == ["128"]
