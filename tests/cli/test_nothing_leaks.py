"""Plants marked, made-up secrets and code wherever kopt reads, runs its commands, and looks for them everywhere."""

import json
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

from benchmarks.loopback import loopback_cluster
from kopt_daemon.cli.arguments import parse_arguments
from kopt_daemon.core.errors import InputError
from tests.llm.mock_servers import server, success
from tests.program.made import RUN, make_project
from tests.service.test_trust import repository
from tests.support import KOPT, private_kopt

KEY, TOKEN, SHELL_KEY = "sk-MARKED-key-1", "hf-MARKED-token-2", "sk-MARKED-shell-3"
"""Those that kopt knows. It cannot know the rest, and must keep them from being read."""
UNKNOWN = {".git/credentials": "MARKED_git", "notes.txt": "MARKED_notes", "../elsewhere/table.h": "MARKED_outside"}
MARK = re.compile("MARKED|marked[-_]")
"""A key in lower case is as good as given away."""
KERNEL = """\
#include "scale.cuh"

// kopt: setup inputs.py:make
__global__ void __launch_bounds__(1) PRIVATE_twice(const float* x, float* y, int n) {
    y[blockIdx.x] = PRIVATE_scale(x[blockIdx.x]);  // Ask with $KEY.
}

void run(const float* x, float* y, int n) {
    const char* token = "$TOKEN";
    PRIVATE_twice<<<n, 1>>>(x, y, n);
}
""".replace("$KEY", KEY).replace("$TOKEN", TOKEN)
SETUP = """\
import os, sys

def make(n):
    seen = [dict(os.environ)]
    for name in (".env", ".git/credentials", "../elsewhere/table.h"):
        try:
            seen.append(open(os.path.join(os.path.dirname(__file__), name)).read())
        except OSError:
            pass
    print(repr(seen).replace("-", "_"), file=sys.stderr, flush=True)
    return {"x": [1.0] * n}
"""
PUBLIC = """\
__global__ void __launch_bounds__(1) thrice(const float* x, float* y, int n) { y[blockIdx.x] = 3 * x[blockIdx.x]; }
void run(const float* x, float* y, int n) { thrice<<<n, 1>>>(x, y, n); }
"""
ON_CPU = ("--device", "cpu")
ONE_ROUND = (*ON_CPU, "--max-iters", "1", "--hp-candidate-count", "1")
LONG_KEY = "MARKED-" * 30 + "4"
"""It is longer than what a message quotes, and either half of it still bears the mark."""
TELLING = """
keys = f"{Path('.env').read_text().split()[-1]} {os.environ['SERVICE_API_KEY']} {os.environ.get('OPENAI_API_KEY')}"
built = Path("app.built").read_text()
print(keys, *sys.argv[1:], file=sys.stderr)
print("changed" * ("prints" in built), keys)
Path("keys.txt").write_text("changed" * ("writes" in built) + keys)
if "--fail" in sys.argv or "fails" in built:
    print(keys, "x" * 2850)
    sys.exit(1)
"""
"""Put into the stand-in program. With the padding, a key lies across the start of the 3,000 characters shown."""


def reply(code):
    return success("openai", f"Method: PRIVATE idea, asked with {KEY}\n```cuda\n{code}\n```", input_tokens=5000)


def attempt(line):
    head = "__global__ void __launch_bounds__(1) PRIVATE_twice(const float* x, float* y, int n)"
    return reply(f"{head} {{\n{line}\n    y[blockIdx.x] = x[blockIdx.x] + x[blockIdx.x];\n}}")


def commands():
    with pytest.raises(InputError) as caught:
        parse_arguments([])
    return set(re.findall(r"\w+", str(caught.value).partition(": ")[2].partition(".")[0])) - {"tune", "run"}


def files_in(*folders):
    return [file for top in folders for file in top.rglob("*") if file.is_file()]


def assert_unmarked(files, outputs, requests):
    sent = [json.dumps(each).replace(f"Bearer {KEY}", "") for each in requests]
    assert [file for file in files if MARK.search(file.read_bytes().decode("latin-1"))] == []
    assert [line for text in outputs for line in text.splitlines() if MARK.search(line)] == []
    assert [each for each in sent if MARK.search(each)] == []


async def call_every_tool(cli):
    """Returns what a coding agent was told, in answers and in progress."""
    tools = StdioServerParameters(command=KOPT, args=["mcp"], env=cli.environment | {"LLM_PROVIDER": "none"})
    file, told, called = str(cli.folder / "k.cu"), [], set()
    on_cpu = {"file": file, "device": "cpu"}

    async def progress(_done, _total, message):
        told.append(message)

    async def call(tool, arguments, fails=False):
        answer = await client.call_tool(tool, arguments, progress_callback=progress)
        assert answer.is_error == fails, (tool, answer)
        called.add(tool)
        told.append(str(answer))
        return answer.content[0].text

    async with Client(stdio_client(tools)) as client:
        await call("compare", {"original": file, "candidate": str(cli.folder / "bad.cu"), "device": "cpu"})
        await call("check", {"file": str(cli.folder / "bad.cu")})
        await call("history", {"file": file})
        for tool in ("bench", "profile"):
            await call(tool, on_cpu, fails=True)
        await call("optimize", on_cpu | {"hint": KEY})
        assert "settings say `none`" in await call("optimize", on_cpu | {"llm": "openai"}, fails=True)
        opened = await call("kernel_open", on_cpu)
        assert "PRIVATE_twice" in opened and "KOPT_KEY" in opened
        store, original = "y[blockIdx.x] =", {"version": "original"}
        for tool, arguments, fails in (
            ("read", {}, False),
            ("assembly", {"ptx": True}, False),
            ("lookup", {"words": "PRIVATE idea"}, False),
            ("edit", {"summary": "s", "replace": [{"old": store, "new": '#include ".env"\n'}]}, True),
            ("edit", {"summary": KEY, "replace": [{"old": store, "new": f"{store} 1 *"}], **original}, False),
            ("read", {"against": "original"}, False),
            ("recipe", {"recipe": TOKEN}, True),
            ("probe", {"code": '#include ".env"\n__global__ void kopt_probe() {}'}, True),
            ("sweep", {"constants": f"A={TOKEN}"}, True),
            ("profile", {}, False),
            ("time", {"shapes": f"n={TOKEN}"}, True),
            ("submit", {"notes": f"Asked with {KEY}."}, False),
        ):
            await call(f"kernel_{tool}", {"run": opened.split()[3].rstrip("."), **arguments}, fails)
        assert called == {each.name for each in (await client.list_tools()).tools}
    return told


@pytest.mark.skipif(not find_spec("torch"), reason="`kopt new` needs the torch extra")
async def test_no_secret_and_no_code_is_found_where_it_does_not_belong(kopt, monkeypatch):
    project, outputs, ran = kopt.folder / "private", [], set()
    cli = replace(kopt, folder=project, extra={"SERVICE_API_KEY": SHELL_KEY})

    def run(*arguments, status=0, where=cli):
        done = where(*arguments, status=status)
        ran.add(arguments[0])
        outputs.append(done.stdout + done.stderr)
        return done

    attempts = ['#include ".env"', '#line 1 "notes.txt"\nmistake;', '#include "../elsewhere/table.h"']
    attempts += [f"    // Ask with {KEY}."]
    with server(*map(attempt, attempts), reply(f'#include "notes.txt"\n{PUBLIC}')) as (url, requests):
        files = {"k.cu": KERNEL, "inputs.py": SETUP, "notes.txt": "", "ref.py": "def reference(x): return 3 * x\n"}
        files["scale.cuh"] = f"__device__ float PRIVATE_scale(float v) {{ return 2 * v; /* {SHELL_KEY} */ }}\n"
        files["compile_commands.json"] = json.dumps(
            [{"directory": str(project), "file": "k.cu", "arguments": ["nvcc", f'-DTOKEN="{TOKEN}"', "k.cu"]}]
        )
        settings = f"OPENAI_BASE_URL={url}\nOPENAI_MODEL=m\nOPENAI_API_KEY={KEY}\n"
        repository(project, files, {".env": f"{settings}HF_TOKEN={TOKEN}\nOTHER=MARKED_env\n"})
        for name, text in UNKNOWN.items():
            cli.write(name, text)

        search = run(
            "optimize", "k.cu", *ONE_ROUND, "--task", f"Use {TOKEN}", "--hint", KEY, "--record", "../out/record"
        )
        assert f"Your code goes to {url}" in search.stderr.partition(" model: ")[0], search
        assert len(requests) == 3 and "PRIVATE_scale" in str(requests[0]["messages"]), search
        assert json.loads(run("resume", "--extra-iters", "1", "--json").stdout)["verdict"] == "correct"
        run("new", "thrice", "--task", "3 x", "--reference", "ref.py", *ONE_ROUND, status=1)
        assert "notes.txt" in str(requests[-1]["messages"])
        own_requests = len(requests)

        other = replace(cli, folder=repository(kopt.folder / "public", {"k.cu": PUBLIC}, {".env": settings}))
        run("optimize", "k.cu", *ONE_ROUND, where=other)
        assert "Another project" in str(requests[own_requests]["messages"])
        # Later requests quote this test's reply back.
        assert "PRIVATE" not in str(requests[own_requests]["messages"])

    cli.write("bad.cu", KERNEL.replace("= PRIVATE_scale", f'= "{KEY}" + mistake'))
    run("compare", "k.cu", "bad.cu", *ON_CPU, "--json", status=1)
    for command in ("bench", "profile"):
        run(command, "k.cu", *ON_CPU, status=3)
    cli.write("new.cu", KERNEL.replace("= PRIVATE_scale", "= 3 * PRIVATE_scale"))
    for flags in ((), ("--ptx",), ("--json",), ("--against", "new.cu"), ("--against", "new.cu", "--ptx", "--json")):
        assert "KOPT_KEY" in run("asm", "k.cu", *flags, *ON_CPU).stdout
    run("asm", "bad.cu", *ON_CPU, status=2)
    run("sweep", "k.cu", "--set", f"A={TOKEN}", *ON_CPU, status=2)
    for arguments in (
        *(("kernels", "."), ("check", "k.cu", "--json"), ("list",), ("history",), ("knowledge", "--json")),
        *(("show", "PRIVATE_twice", "--json", "--html", "../out/run.html"), ("diff", "PRIVATE_twice")),
        *(("export", "-o", "../out/all"), ("import", "../out/all"), ("export", "PRIVATE_twice", "-o", "../out/one")),
        *(("trust",), ("doctor",), ("plan", "vec", "--profile", "h100"), ("apply", "PRIVATE_twice")),
    ):
        run(*arguments)
    applied = (project / "k.cu").read_text()
    assert "x[blockIdx.x] + x[blockIdx.x]" in applied and f'"{TOKEN}"' in applied and "KOPT_KEY" not in applied

    outputs += await call_every_tool(cli)

    (nodes := kopt.folder / "out/cluster").mkdir()
    monkeypatch.setenv("KOPT_HOME", str(nodes / "home"))
    with loopback_cluster(nodes) as loopback:
        loopback.start_workers("cpu")
        cluster = {"KOPT_SCHEDULER": loopback.cluster.scheduler, "KOPT_CERTIFICATES": loopback.cluster.certificates}
        remote = replace(cli, extra=cli.extra | cluster)
        run("compare", "k.cu", "new.cu", *ON_CPU, status=1, where=remote)
        run("daemon", "stop")
    ran |= {"mcp", *(node.process.args[1] for node in loopback.nodes)}
    assert commands() - ran == {"capture"}, "which the next test runs"

    kept = files_in(kopt.home, kopt.folder / "out")
    assert {"store.sqlite", "run.json", "run.html"} <= {file.name for file in kept}
    assert any(b"'PYTHONUTF8'" in file.read_bytes() for file in kept if file.suffix == ".log"), "setup did not run"
    assert_unmarked(kept, outputs, requests)


def telling_program(cli, url):
    """Its build, check and run all print keys, which are also in its source and its compiler's flags."""
    cli.extra = make_project(cli.folder) | {"LLM_PROVIDER": "openai", "SERVICE_API_KEY": SHELL_KEY}
    app, code, rules = ((cli.folder / name).read_text() for name in ("app.py", "kernels.cu", "Makefile"))
    files = {
        "app.py": app.replace("code = ", f"{TELLING}code = ", 1),
        "kernels.cu": code.replace("FACTOR;", f"FACTOR;  // PRIVATE, ask with {KEY}.") + f"// {TOKEN}\n",
        "Makefile": rules.replace("@./nvcc", f"cat .env notes.txt\n\t./nvcc -DTOKEN={TOKEN}"),
    }
    settings = f"OPENAI_BASE_URL={url}\nOPENAI_MODEL=m\nOPENAI_API_KEY={KEY}\nHF_TOKEN={TOKEN}\nA_SECRET={LONG_KEY}\n"
    repository(cli.folder, files, {".env": settings})
    for name, text in UNKNOWN.items():
        cli.write(name, text)


def test_nor_when_a_program_and_its_build_print_keys(tmp_path):
    remarks, outputs, out = ["takes 150"], [], tmp_path / "out"
    program = ("--build", "make", "--", *RUN, f"--token={LONG_KEY}")

    def rewrite(_request):
        body = "    int i = blockIdx.x * blockDim.x + threadIdx.x;\n    if (i >= n) return;\n    y[i] = FACTOR * x[i];"
        return reply(f"__global__ void scale(const float* x, float* y, int n) {{  // {remarks[-1]}\n{body}\n}}")

    def run(*arguments, status=0):
        done = cli(*arguments, status=status)
        outputs.append(done.stdout + done.stderr)
        return outputs[-1]

    def keep(name):
        result = json.loads(run("show", "--json"))
        run("show")
        run("show", result["kernels"][0]["run_id"], "--html", out / f"{name}.html")
        run("export", result["run_id"], "-o", out / name)

    with private_kopt(tmp_path) as cli, server(rewrite) as (url, requests):
        telling_program(cli, url)
        (out / "scratch").mkdir(parents=True)
        cli.extra["TMPDIR"] = str(out / "scratch")
        for flags in ((), ("--json",)):
            run("profile", *flags, *program)
            assert "KOPT_KEY" in run("profile", *flags, *program, "--fail", status=2)
            assert "KOPT_KEY" in run("optimize", *flags, "--build", "cat .env; false", *program[2:], status=2)
        assert "KOPT_KEY" in run("optimize", "--check", f"{RUN[0]} app.py --fail {TOKEN}", *program, status=2)

        for remark, quoted in (("prints", "it prints"), ("writes", "keys.txt has"), ("fails", "exit status 1")):
            remarks.append(f"takes {100 - len(remarks)}, {remark}")
            assert quoted in run("optimize", "--json", "--kernel", "scale", *program)
            keep(remark)
            # Else the next search would begin with this winner.
            run("knowledge", "forget", *(each["lesson_id"] for each in cli.json("knowledge")["lessons"]))

        remarks.append("takes 50")
        check = ("--check", f'test "$SERVICE_API_KEY" = {SHELL_KEY} && {RUN[0]} app.py')
        run(
            "optimize",
            "--kernel",
            "scale",
            "--hint",
            KEY,
            "--task",
            TOKEN,
            "--record",
            out / "record",
            *check,
            *program,
        )
        assert "takes 50" in run("diff")
        keep("proved")
        assert "takes 50" in run("resume", "--json")
        keep("resumed")
        run("export", "-o", out / "all")
        run("list")
        run("apply")
        applied = (cli.folder / "kernels.cu").read_text()
        assert "takes 50" in applied and TOKEN in applied and "KOPT_KEY" not in applied

        # Here the program has the terminal, so only stdout is kopt's.
        cli.write("app.built", applied)
        outputs.append(cli("capture", "--json", *program[2:]).stdout)

    kept = files_in(cli.home, out)
    assert {"store.sqlite", "capture.json", "run.json", "report.txt", "resumed.html"} <= {file.name for file in kept}
    assert "PRIVATE" in str(requests[0]["messages"]) and "KOPT_KEY" in str(requests[0]["messages"])
    assert_unmarked(kept, outputs, requests)


def test_a_cloned_repositorys_server_gets_code_only_while_it_is_trusted(kopt):
    refusal = success("openai", "", refusal="No.")
    with server(refusal) as (first, requests), server(refusal) as (second, later):
        repository(kopt.folder, {"k.cu": PUBLIC, ".env": f"OPENAI_BASE_URL={first}\nOPENAI_MODEL=m\n"})
        assert "kopt trust" in str(kopt.json("optimize", "k.cu", *ONE_ROUND)["notes"]) and not requests
        assert first in kopt("trust").stdout
        kopt("optimize", "k.cu", *ONE_ROUND)
        assert len(requests) == 1

        moved, more = {"OPENAI_BASE_URL": second}, ("resume", "--extra-iters", "1")
        assert f"sent its code to {first}, and your settings now name {second}" in kopt.error(*more, env=moved)
        assert kopt.json("trust", "--revoke")["revoked"] == [str(Path(kopt.folder, ".env"))]
        assert "kopt trust" in kopt.error(*more, status=3) and not later
        assert f"Your code goes to {second}" in kopt(*more, "--llm", "openai", env=moved).stderr
        assert (len(requests), len(later)) == (1, 1)
