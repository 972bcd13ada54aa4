from benchmarks.faults import run_storm


async def test_random_kills_lose_no_trial_and_leave_no_process():
    toll = await run_storm(kills=6, seed=0)
    assert set(toll.kills) == {"daemon", "runner", "compile worker"}
    assert toll.reported
    assert (toll.lost, toll.processes_left, toll.damaged_files, toll.verdicts["wrong"]) == (0, 0, 0, 0)
