"""The command line's grammar. Each command names its function as `module:function`, imported only when it runs.

A flag whose destination is in capitals overrides the setting of that name.
"""

import argparse
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from kopt_daemon.core.choices import PROVIDER_USAGE
from kopt_daemon.core.errors import InputError

_Parser: TypeAlias = argparse.ArgumentParser
_AddCommand: TypeAlias = Callable[..., _Parser]
_RUN_HELP = "a run's id, or a kernel or file for its latest run (default: this project's latest)"
_PROGRAM_COMMANDS = {"optimize", "tune", "profile"}
_PROGRAM_FLAGS = {"build", "check", "kernel", "apply", "fresh", "hint", "task", "includes", "defines", "json"}
"""Those that go with a whole program, beside the settings."""


class _StrictParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse_arguments(arguments: Sequence[str], may_run_programs: bool = True) -> argparse.Namespace:
    arguments, program = _split_off_program(arguments) if may_run_programs else (arguments, [])
    parser = _StrictParser(
        prog="kopt",
        description="Time, diagnose and optimize CUDA kernels, with no harness to write.",
        epilog="Exit status: 0 done; 1 wrong, invalid or slower than a baseline; 2 bad input; 3 something is missing.",
    )
    parser.add_argument(
        "--version", dest="run_command", action="store_const", const="operations:version", help="print the version"
    )
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def add(name: str, function: str, summary: str, aliases: Sequence[str] = ()) -> _Parser:
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", aliases=aliases
        )
        command.set_defaults(run_command=function)
        command.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object")
        return command

    for add_group in (_add_inspection, _add_search, _add_drafting, _add_store, _add_operations, _add_cluster):
        add_group(add)
        if arguments and arguments[0] in commands.choices:
            break  # The whole grammar takes 10 ms to build.
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        commands.choices.get(options.command, parser).error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.run_command is None:
        parser.error(f"name a command: {', '.join(commands.choices)}")
    if options.command in _PROGRAM_COMMANDS:
        _choose_program(options, program, commands.choices[options.command])
    return options


def _split_off_program(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """`--` may also stand before a source file or a folder, as in any command."""
    if "--" not in arguments or _PROGRAM_COMMANDS.isdisjoint(arguments[:2]):
        return arguments, []
    own, rest = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    first = rest[0] if rest else ""
    is_source = re.search(r"\.(?:cuh?|[ch](?:pp|xx)?|cc|hh|inl|py(?::\w+)?)$", first) or (
        Path(first).exists() and not shutil.which(first) and not shutil.which(f"./{first}")
    )
    builds = any(each.partition("=")[0] in ("--build", "--check") for each in own)
    return (arguments, []) if is_source and not builds else (own, rest)


def _choose_program(options: argparse.Namespace, program: Sequence[str], command: _Parser) -> None:
    options.program = list(program)
    given = [action for action in command._actions if getattr(options, action.dest, None) not in (None, action.default)]
    named = {action.dest: (action.option_strings or [getattr(options, action.dest)])[-1] for action in given[::-1]}
    if options.file is not None and not program:
        if flag := named.get("build") or named.get("check"):
            command.error(f"{flag} is for a whole program, which goes after `--`")
        return
    if other := next((name for dest, name in named.items() if dest not in _PROGRAM_FLAGS and not dest.isupper()), None):
        command.error(
            f"{other} does not go with a whole program" if program else "name a FILE, or a program after `--`"
        )
    options.run_command = "program:profile" if options.command == "profile" else "program:optimize"


def _add_inspection(add: _AddCommand) -> None:
    kernels = add("kernels", "listing:kernels", "list the kernels in files or folders")
    kernels.add_argument("paths", nargs="+", metavar="PATH")
    _compiler_flags(kernels)

    check = add("check", "measure:check", "compile and analyse, with no GPU")
    _kernel_flags(check)
    check.add_argument("--arch", help="the architecture to compile for, such as sm_90")

    asm = add("asm", "assembly:asm", "list a kernel's SASS or PTX by source line, with no GPU")
    _kernel_flags(asm)
    asm.add_argument("--arch", help="the architecture to compile for, such as sm_90")
    asm.add_argument("--ptx", action="store_true", help="list PTX instead of SASS")
    asm.add_argument("--against", metavar="OTHER", help="show the kernel of this file beside it")
    asm.epilog = "--kernel also takes a template's instance, as in --kernel 'scale<float, 4>'."

    bench = add("bench", "measure:bench", "time each kernel")
    profile = add("profile", "measure:profile", "name each kernel's bottleneck, in a file or a program")
    for timed in (bench, profile):
        _kernel_flags(timed)
        _optional(timed.add_argument("candidate", metavar="[CANDIDATE]", help="a Python candidate, beside its problem"))
        _shape_flags(timed)
        _python_flags(timed, casting=timed is bench)
    _program_flags(profile)
    bench.add_argument("--save-baseline", metavar="FILE", help="write the timings to FILE")
    bench.add_argument("--baseline", metavar="FILE", help="time at the shapes of FILE, and compare with it")
    bench.add_argument("--fail-slower", metavar="5%", help="exit with 1 if a kernel is this much slower than that")

    compare = add("compare", "measure:compare", "verify an edited kernel and time it against the original")
    _kernel_flags(compare, "ORIGINAL")
    _optional(compare.add_argument("candidate", metavar="CANDIDATE"))
    _optional(
        compare.add_argument("newer", metavar="[NEWER]", help="a second Python candidate, timed against the first")
    )
    _optional(next(each for each in compare._actions if each.dest == "file"))
    compare.add_argument("--ref", metavar="FILE", help="ORIGINAL, as CudaForge spells it")
    compare.add_argument("--test", metavar="FILE", help="CANDIDATE, as CudaForge spells it")
    compare.add_argument("--device-idx", metavar="N", help="--device, as CudaForge spells it")
    _shape_flags(compare)
    _gate_flags(compare)
    _python_flags(compare, casting=True)

    capture = add("capture", "capture:capture", "run a program, record its launches and rank its kernels")
    capture.add_argument("--kernel", dest="only", action="append", metavar="NAME", help="record only these kernels")
    capture.add_argument(
        "--max-buffer",
        type=whole_number,
        default=1024,
        metavar="MIB",
        help="the most to keep of one buffer (default: 1024)",
    )
    capture.add_argument("--forget", action="store_true", help="remove this project's captures instead")
    capture.add_argument("program", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def _add_search(add: _AddCommand) -> None:
    optimize = add(
        "optimize", "search:optimize", "make a kernel or a whole program faster, checked to be right", ["tune"]
    )
    _kernel_flags(optimize)
    _shape_flags(optimize)
    _search_flags(optimize)
    _task_flags(optimize)
    _optional(optimize.add_argument("candidate", metavar="[CANDIDATE]", help="a Python solution to start from"))
    _python_flags(optimize)
    _solution_flags(optimize)
    optimize.add_argument("--for-gpu", metavar="'H100, Triton 3.6'", help="write Python for a GPU that is elsewhere")
    optimize.add_argument("--fresh", action="store_true", help="start a folder of problems, or a program, over")
    _program_flags(optimize)(
        "--check", metavar="COMMAND", help="must pass with the patch (default: the outputs must match)"
    )

    sweep = add("sweep", "search:optimize", "check and time every combination of the constants that you name")
    _kernel_flags(sweep)
    _shape_flags(sweep)
    for flag, name, value, summary in (
        ("--set", "values", "TILE=16,32", "values for a constant, beside those of `// kopt: tune`"),
        ("--where", "where", "'BX*BY>=64'", "only the combinations that satisfy this"),
    ):
        sweep.add_argument(flag, dest=name, action="append", default=[], metavar=value, help=summary)
    sweep.add_argument("--apply", action="store_true", help="write the best into the file")
    sweep.add_argument("--max-seconds", dest="KOPT_MAX_SECONDS", metavar="N", help="stop after this long")
    _gate_flags(sweep)

    resume = add("resume", "search:resume", "continue a run")
    resume.add_argument("run", nargs="?", metavar="RUN", help=f"an export, a folder of problems, {_RUN_HELP}")
    resume.add_argument("--extra-iters", type=whole_number, default=0, metavar="N", help="allow N more rounds")
    _device_flag(resume)
    _search_flags(resume)
    _solution_flags(resume)
    resume.add_argument("--unconfined", action="store_true", help="run Python with no isolation, at your own risk")

    apply = add("apply", "search:apply", "write a run's result into its file")
    apply.add_argument("run", nargs="?", metavar="RUN", help=_RUN_HELP)
    apply.add_argument("-o", "--output", metavar="FILE.py", help="write a Python solution here instead")


def _program_flags(command: _Parser) -> Callable[..., argparse.Action]:
    _optional(next(each for each in command._actions if each.dest == "file"))
    group = command.add_argument_group("A whole program: `-- PROGRAM ARG...` in place of FILE, or as in kopt.toml")
    group.add_argument("--build", metavar="COMMAND", help="builds it, in a copy of the project")
    return group.add_argument


def _solution_flags(command: _Parser) -> None:
    command.add_argument("-o", "--output", metavar="PATH", help="where a Python solution goes, or those of a folder")
    command.add_argument("--jobs", type=whole_number, default=4, metavar="N", help="problems of a folder at once")


def _add_drafting(add: _AddCommand) -> None:
    new = add("new", "new:new", "write a first kernel, check it against PyTorch, and optimize it", ["run"])
    new.add_argument("op", nargs="?", metavar="OP", help="gemm, softmax, layernorm, or a name of your own")
    _task_flags(new)
    for flag, value, summary in (
        ("--spec", "FILE", "the task as YAML, TOML or JSON; flags override it"),
        ("--from-cu", "FILE", "start from a copy of this file's kernel"),
        ("--kernel", "NAME", "which kernel of that file"),
        ("--dtype", "fp16|bf16|fp32", "the tensors' type"),
        ("--reference", "FILE.py[:NAME]", "a PyTorch function that is the truth"),
    ):
        new.add_argument(flag, metavar=value, help=summary)
    new.add_argument("--trust-reference", action="store_true", help="let a model's reference run unconfined")
    new.add_argument("--web-search", choices=["exa", "tavily", "serpapi"], help="send the task's words for hints")
    new.add_argument("-o", "--output", metavar="FILE.cu", help="default: OP.cu, or the next free name")
    for add_flags in (_device_flag, _compiler_flags, _shape_flags, _search_flags):
        add_flags(new)

    plan = add("plan", "plan:plan", "show which tile sizes fit a device; runs nothing")
    plan.add_argument("workload", choices=["gemm", "vec"])
    plan.add_argument("--profile", required=True, metavar="NAME", help="atlas-a2, cpu-cache, h100, sm_86... or a file")
    plan.add_argument("--derive", action="store_true", help="pick the tiles instead of sweeping them")
    plan.add_argument("--shapes", help="the sizes to derive for, such as M=512,N=512,K=512")
    plan.add_argument("--dtype", metavar="fp16|bf16|fp32", help="the inputs' type")
    plan.add_argument("--set", dest="sweep", action="append", default=[], metavar="BM=64,128", help="sweep these")


def _task_flags(command: _Parser) -> None:
    command.add_argument("--task", metavar="TEXT", help="what the kernel does, for the model, in any language")
    command.add_argument("--operator", metavar="NAME", help="the operator's name, by which `resume` finds the run")


def _add_store(add: _AddCommand) -> None:
    listing = add("list", "runs:list_runs", "list the runs")
    listing.add_argument("--accepted", action="store_true", help="only those with a result that passed the gate")

    show = add("show", "runs:show", "report on a run")
    show.add_argument("run", nargs="?", metavar="RUN", help=_RUN_HELP)
    show.add_argument("--html", metavar="FILE", help="also write the run's plots as one page")

    diff = add("diff", "runs:diff", "show what changed between two versions of a run")
    diff.add_argument("run", nargs="?", metavar="RUN", help=_RUN_HELP)
    diff.add_argument("before", nargs="?", default="v0", metavar="FROM", help="such as v0, the default")
    diff.add_argument("after", nargs="?", default="best", metavar="TO", help="such as v3 (default: best)")

    history = add("history", "runs:history", "show each kernel's latency across edits")
    history.add_argument("file", nargs="?", metavar="FILE", help="default: every file")
    history.add_argument("--kernel", metavar="NAME")
    history.add_argument("--limit", type=whole_number, default=200, metavar="N", help="measurements for each kernel")

    knowledge = add("knowledge", "runs:knowledge", "list, search or forget what earlier runs learned")
    knowledge.add_argument("action", nargs="?", default="list", choices=["list", "search", "forget"])
    knowledge.add_argument("words", nargs="*", metavar="WORD", help="words to search for, or the ids to forget")

    export = add("export", "transfer:export", "write a run, or the whole store, to a folder")
    export.add_argument("run", nargs="?", metavar="RUN", help="a run's id or kernel (default: the whole store)")
    export.add_argument("-o", "--output", metavar="DIR", help="default: kopt-RUN, or kopt-export")
    export.add_argument("--knowledge", action="store_true", help="only what earlier runs learned")

    add("import", "transfer:import_folder", "read an exported folder into the store").add_argument(
        "folder", metavar="DIR"
    )


def _add_operations(add: _AddCommand) -> None:
    _device_flag(add("doctor", "operations:doctor", "say what this machine has, and how to get the rest"))
    daemon = add("daemon", "operations:daemon", "start, inspect or stop the daemon")
    daemon.add_argument("action", choices=["start", "status", "stop"])
    trust = add("trust", "operations:trust", "allow the model server that this project's files name")
    trust.add_argument("path", nargs="?", default=".", metavar="DIR", help="default: the working folder")
    trust.add_argument("--revoke", action="store_true", help="take that back")
    add("mcp", "mcp_server:serve", "serve these commands to a coding agent, over MCP on stdio")


def _add_cluster(add: _AddCommand) -> None:
    certificates = add("certificates", "operations:certificates", "make the files that let machines into a cluster")
    scheduler = add("scheduler", "operations:scheduler", "run a cluster's Dask scheduler")
    worker = add("worker", "operations:worker", "lend this machine's GPUs to a cluster")
    certificates.add_argument("KOPT_SCHEDULER", metavar="HOST[:PORT]", help="where the scheduler will run")
    for node in (scheduler, worker):
        node.add_argument("KOPT_SCHEDULER", nargs="?", metavar="HOST[:PORT]", help="default: as the certificates say")
        node.add_argument("--listen", metavar="HOST[:PORT]", help="the interface and port to listen on")
    for command in (certificates, scheduler, worker):
        command.add_argument("--certificates", dest="KOPT_CERTIFICATES", metavar="DIR", help="default: in KOPT_HOME")
    worker.add_argument("--device", dest="GPU_IDS", metavar="auto|cpu|N,N", help="default: every GPU")


def _kernel_flags(command: _Parser, file: str = "FILE") -> None:
    command.add_argument("file", metavar=file)
    command.add_argument("--kernel", metavar="NAME", help="only this kernel")
    command.add_argument("--line", type=whole_number, metavar="N", help="only the kernel at this line")
    _device_flag(command)
    _compiler_flags(command)


def _device_flag(command: _Parser) -> None:
    command.add_argument("--device", dest="GPU_IDS", metavar="auto|cpu|N,N", help="default: a GPU if there is one")
    command.add_argument("--scheduler", dest="KOPT_SCHEDULER", metavar="HOST|none", help="run on this cluster")


def _compiler_flags(command: _Parser) -> None:
    command.add_argument("-I", dest="includes", action="append", metavar="DIR", help="a folder with headers")
    command.add_argument("-D", dest="defines", action="append", metavar="NAME[=VALUE]", help="define a macro")


def _shape_flags(command: _Parser) -> None:
    shapes = command.add_mutually_exclusive_group()
    shapes.add_argument("--shapes", help="such as 'B=1024,N=512;B=4096,N=8192' or '2048^3'")
    shapes.add_argument(
        "--shape-profile",
        dest="shapes",
        choices=["small", "medium", "large", "sweep"],
        help="1024, 2048 or 4096 on each dimension, or all three",
    )


def _gate_flags(command: _Parser) -> None:
    command.add_argument(
        "--no-sanitizer", dest="KOPT_SANITIZER", action="store_const", const="off", help="skip compute-sanitizer"
    )
    for flag, setting, value, summary in (
        ("--epsilon", "ACCEPT_EPSILON", "0.02", "the least gain that counts"),
        ("--multi-shape-aggregator", "MULTI_SHAPE_AGGREGATOR", "mean|worst|weighted", "how several shapes combine"),
    ):
        command.add_argument(flag, dest=setting, metavar=value, help=summary)


def _optional(positional: argparse.Action) -> None:
    """Unlike `nargs="?"`, this still lets flags stand between the files."""
    positional.required = False


def _python_flags(command: _Parser, casting: bool = False) -> None:
    add = command.add_argument_group("Python targets: problem.py, a task's folder, or file.py:function").add_argument
    add("--inputs", metavar="'f16[M,K], f16[K,N]'", help="a function's arguments, if its file has no get_inputs()")
    add("--tol", dest="tolerance", type=_share, metavar="1e-2", help="allow this share of the output's size")
    if casting:
        add("--precision", choices=["fp32", "fp16", "bf16"], help="cast a KernelBench model and its inputs")
    add("--tf32", action="store_true", help="allow TF32 matrix products, for the reference too")
    add("--compile", dest="compiled", action=argparse.BooleanOptionalAction, help="also time torch.compile")
    add("--warmup", type=_count, metavar="N", help="untimed calls at each shape (default: 3)")
    add("--repeat", type=whole_number, metavar="N", help="timed calls at each shape, at least 6 (default: as needed)")
    add(
        "--timeout", dest="seconds", type=whole_number, metavar="SECONDS", help="for an import or a call (default: 300)"
    )
    add("--unconfined", action="store_true", help="run the code with no isolation, at your own risk")


def _search_flags(command: _Parser) -> None:
    command.add_argument("--apply", action="store_true", help="write the result into the file")
    command.add_argument("--hint", metavar="TEXT", help="your own instructions to the model (default: kopt.toml's)")
    for flag, setting, value, summary in (
        ("--llm", "LLM_PROVIDER", "PROVIDER", PROVIDER_USAGE),
        ("--record", "KOPT_RECORD", "DIR", "keep prompts and replies there, for replay"),
        ("--max-iters", "MAX_ITERATIONS", "N", "rounds of each conversation with the model"),
        ("--hp-candidate-count", "HP_CANDIDATE_COUNT", "N", "conversations at once"),
        ("--effort", "KOPT_EFFORT", "LEVEL", "how long the model reasons: low, medium, high, xhigh or max"),
        ("--max-output-tokens", "KOPT_MAX_OUTPUT_TOKENS", "N", "the longest reply, reasoning included"),
        ("--max-seconds", "KOPT_MAX_SECONDS", "N", "stop after this long"),
        ("--max-tokens", "KOPT_MAX_TOKENS", "N", "stop after this many tokens"),
        ("--max-cost", "KOPT_MAX_COST", "N", "stop at this cost; needs KOPT_INPUT_PRICE and KOPT_OUTPUT_PRICE"),
    ):
        command.add_argument(flag, dest=setting, metavar=value, help=summary)
    _gate_flags(command)


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"`{text[:40]}` is not a number above 0 and below 1")


def _count(text: str) -> int:
    return 0 if text == "0" else whole_number(text)


def whole_number(text: str) -> int:
    if not (text.isdecimal() and len(text) < 7 and int(text) > 0):
        raise argparse.ArgumentTypeError(f"`{text[:40]}` is not a whole number from 1 to 999999")
    return int(text)
