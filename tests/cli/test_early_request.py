"""A request leaves before the command's heavy imports, and is answered once."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import CANDIDATES, wait_until

UNTIL_SENT = """
import os, sys
from kopt_daemon.cli.main import main
from kopt_daemon.service import transport

def report(*_):
    heavy = {"asyncio", "chardet", "pydantic", "rich", "tree_sitter"}
    sys.exit(" ".join(sorted(heavy & sys.modules.keys())) or 77)

transport.send_ahead = report
main(sys.argv[1:])
"""


@pytest.mark.parametrize("command", ["check", "bench", "profile", "compare a.cu", "optimize", "tune", "sweep"])
def test_nothing_heavy_is_loaded_before_the_request_leaves(kopt, command):
    kopt.write("a.cu", "__global__ void k() {}")
    arguments = [sys.executable, "-c", UNTIL_SENT, *command.split(), "a.cu"]
    for _ in ("without a .env", "with one"):
        finished = subprocess.run(arguments, cwd=kopt.folder, capture_output=True, text=True)
        assert (finished.stderr, finished.returncode) == ("", 77)
        kopt.write(".env", "ACCEPT_EPSILON=0.05\n")


def test_the_daemon_decodes_the_files_and_refuses_those_that_are_no_text(kopt):
    (kopt.folder / "wide.cu").write_text("// 内核\n__global__ void k() {}", "utf-16")
    (kopt.folder / "binary.cu").write_bytes(bytes(range(256)) * 8)
    for _ in ("cold", "warm"):
        assert "binary.cu is not a text file" in kopt.error("compare", "wide.cu", "binary.cu", "--device", "cpu")
    command = [sys.executable, "-X", "importtime", "-c", "from kopt_daemon.cli.main import main; main()"]
    finished = subprocess.run([*command, "check", "wide.cu"], cwd=kopt.folder, capture_output=True, text=True)
    assert "wide.cu:2" in finished.stdout and "chardet" not in finished.stderr


def test_a_request_is_run_once_with_its_events_whether_or_not_a_daemon_was_ready(kopt):
    command = ("compare", kopt.example("transpose.cu"), CANDIDATES / "transpose.tiled.cu", "--device", "cpu")
    kopt("daemon", "stop")
    for count in (1, 2):
        assert kopt(*command, "--shapes", "64^2").stderr == "Verifying transpose\n"
        assert (kopt.home / "daemon.log").read_text().count("compare ended") == count


def test_a_daemon_that_is_slow_to_greet_still_gets_the_request_once(kopt):
    pid = kopt.json("daemon", "start")["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        process = kopt.start("check", kopt.example("scale.cu"), "--device", "cpu")
        wait_until(lambda: "pydantic_core" in Path(f"/proc/{process.pid}/maps").read_text())
    finally:
        os.kill(pid, signal.SIGCONT)
    assert "scale" in process.communicate()[0]
    assert (kopt.home / "daemon.log").read_text().count("check ended") == 1


@pytest.mark.parametrize("flag", ["--kernel", "--shapes"])
def test_bytes_that_are_no_text_are_bad_input(kopt, flag):
    kopt("daemon", "start")
    assert kopt.error("bench", kopt.example("scale.cu"), "--device", "cpu", flag, "\udcff=")
