"""Replays the kernels of programs/indirect.cu: from a recording of it on the CPU device, and live on a GPU."""

import json
import shutil
import subprocess
import tarfile
import time
from pathlib import Path

import pytest

from kopt_daemon.core.device import CPU
from kopt_daemon.core.home import state_folder
from kopt_daemon.core.source import Project
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.capture.demangle import demangle
from kopt_daemon.workload.capture.recording import record
from kopt_daemon.workload.capture.store import captures_for
from kopt_daemon.workload.recording.dry_run import dry_run
from tests.workload.capture.made import compare, prepare

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROGRAM = Path(__file__).with_name("programs") / "indirect.cu"
RECORDING = Path(__file__).parents[2] / "recordings" / "indirect-capture.tar.gz"
# A right edit and a wrong one. The program's own floats are all equal, so most wrong ones pass on those.
IN_MEMORY = {
    "sum_rows": (("+= rows[row][k]", "+= *(rows[row] + k)"), ("+= rows[row][k]", "+= rows[0][k]")),
    "scale_segments": (("own.gain * own.in[i]", "own.in[i] * own.gain"), ("own.in[i]", "own.in[0]")),
    "walk": (("totals[i] = total", "*(totals + i) = total"), ("= heads[i]->next;", "= heads[i]->next->next;")),
    "weigh": (("result[i] =", "*(result + i) ="), ("[tables.order[i]]", "[i]")),
    "difference": (("in[i - 3]", "*(in + i - 3)"), ("in[i - 3]", "in[i - 2]")),
    "interleave": (
        ("even[2 * i + 1] * 2", "2 * even[2 * i + 1]"),
        (
            "odd[2 * i] = in[i];\n    even[2 * i] = even[2 * i + 1] * 2;",
            "even[2 * i] = even[2 * i + 1] * 2;\n    odd[2 * i] = in[i];",
        ),
    ),
    "permute": (("in[ids[i]]", "*(in + ids[i])"), ("in[ids[i]]", "in[i]")),
}
IN_TEXTURES = {
    "fetch": (("n - 1 - i", "n - i - 1"), ("n - 1 - i", "i")),
    "gradient": (("out[y * width + x]", "out[x + y * width]"), ("x + 1.5f", "x + 2.5f")),
    "resample": (("colour.x + colour.w", "colour.w + colour.x"), ("colour.x + colour.w", "colour.x + colour.z")),
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    path, stored = Path(shutil.copy(PROGRAM, folder)), state_folder("captures", f"{time.time_ns():020}")
    with tarfile.open(RECORDING) as archive:
        for member in archive:
            (stored / member.name).write_bytes(archive.extractfile(member).read())
    place = {"folder": str(folder), "projects": [str(folder)], "started": time.time() + 1}
    (stored / "capture.json").write_text(json.dumps(json.loads((stored / "capture.json").read_text()) | place))
    return path


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captured")
    path = Path(shutil.copy(PROGRAM, folder))
    subprocess.run(["nvcc", "-arch=native", path, "-o", folder / "app"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        recording = record(["./app"], (), 1 << 20, keep_stdout=True)
    assert (recording.failure, recording.warnings) == (None, ())
    return path


async def check(executor, path, name, right, wrong):
    prepared = await prepare(executor, path, name)
    outcome = await compare(executor, prepared, right)
    assert not outcome.rejected, outcome.reason
    assert prepared.builds[0].plan.origin == "capture"
    outcome = await compare(executor, prepared, wrong)
    assert outcome.verdict == "wrong", outcome.reason


@pytest.mark.parametrize("executor", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", IN_MEMORY)
async def test_recorded_pointers_and_aliasing_replay(executor, recorded, name):
    await check(executor, recorded, name, *IN_MEMORY[name])


@pytest.mark.parametrize("executor", ["cpu"], indirect=True)
async def test_a_texture_becomes_a_buffer_with_its_layout(executor, recorded):
    [build] = (await prepare(executor, recorded, "resample")).builds
    image, surface = bind(build, build.plan.shapes[0].shape).buffers
    assert (image.element, image.count, image.texture.extent, bool(image.given)) == ("u8", 1920, (40, 12, 0), True)
    assert (surface.element, surface.texture.sampling, surface.captured) == ("f32", None, None)


async def test_a_dry_run_records_the_pointers_and_textures_that_a_gpu_showed(recorded):
    def described(capture):
        launches = {demangle(each.symbol).name: each.launch for each in capture.kernels}
        textures = [each for name in IN_TEXTURES for each in launches[name].textures]
        layouts = [(each.layout, each.is_surface or each.saved) for each in textures]
        return layouts, [
            sorted(each.saved for each in launches[name].pointees) for name in ("sum_rows", "walk", "weigh")
        ]

    [real] = captures_for(str(recorded), None)
    assert described(dry_run(str(recorded), Project(), CPU.for_arch("sm_90")).capture) == described(real.capture)


@pytest.mark.parametrize("executor", [pytest.param("0", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("name", ["sum_rows", "walk", "weigh", "permute", *IN_TEXTURES])
async def test_a_live_capture_replays(executor, captured, name):
    await check(executor, captured, name, *(IN_MEMORY | IN_TEXTURES)[name])
