"""Runs Nsight Compute on the one launch between cuProfilerStart and cuProfilerStop, and reads its CSV pages."""

import csv
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kopt_daemon.core.counters import Counters, InstructionCounters
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.toolchain.process import ProcessResult, find_tool, run_tool

_OUTPUT = ("--config-file", "off", "--csv", "--print-units", "base")
_COLLECTION = (
    *("--clock-control", "none", "--pipeline-boost-state", "dynamic"),  # The card runs as it did when timed.
    *("--profile-from-start", "off", "--launch-count", "1", "--target-processes", "application-only"),
    *("--disable-extra-suffixes", "--force-overwrite"),
)
_OPTIONAL = re.compile(r"unrecognised option '(--pipeline-boost-state|--import-sass)'")
"""ncu 2024 lacks these two, and needs neither."""
_MISSING = (
    "Nsight Compute (ncu) was not found, so there are no counters. "
    "Install it with the CUDA toolkit, and put it on PATH or set CUDA_HOME."
)
_REFUSALS = {
    "ERR_NVGPUCTRPERM": (
        "The driver denies access to GPU counters (ERR_NVGPUCTRPERM). Load the nvidia module with "
        "NVreg_RestrictProfilingToAdminUsers=0, or run as root; a container also needs --cap-add=SYS_ADMIN, "
        "or from driver 565 --cap-add=PERFMON."
    ),
    "LibraryNotLoaded": (
        "This machine does not expose GPU counters (LibraryNotLoaded), as in sandboxed containers. "
        "Use a virtual machine, or a container with the driver's profiling libraries and --cap-add=SYS_ADMIN."
    ),
    "driver resource was unavailable": (
        "Another program holds the GPU's counters. Stop the other profiler, or run `dcgmi profile --pause`."
    ),
    "InterprocessLockFailed|nsight-compute-lock": (
        "ncu cannot take its lock file. Remove nsight-compute-lock from the temporary folder, or set TMPDIR."
    ),
    "not supported on (this )?device|not compatible|unrecognised option": (
        "This ncu does not support the GPU or its driver. Install Nsight Compute 2025.3 or newer."
    ),
}
# ncu prints two decimals at most, and groups digits in threes, so the last separator tells which it is.
_NUMBER = re.compile(r"(?P<whole>-?\d+(?:\D\d{2,3})*?)(?:[.,](?P<decimals>\d{1,2}))?")
_PREDICATE = re.compile(r"^\s*(@\S+\s+)?")


async def collect_metrics(command: Sequence[str], metrics: Sequence[str], report: Path, timeout: float) -> Counters:
    """Whole-kernel metrics. Raises `UnavailableError`, whose message is a note for the user."""
    options = ["--page", "raw", "--apply-rules", "no", "--import-sass", "no"]
    result = await _collect(command, options, metrics, report, timeout)
    if values := read_raw_page(result.output):
        return Counters(metrics=values, report_path=str(report))
    raise UnavailableError(explain_failure(result))


async def collect_lines(command: Sequence[str], metrics: Sequence[str], report: Path, timeout: float) -> Counters:
    """Counters and stall samples for each instruction, and further metrics in the same process."""
    options = ["--page", "source", "--print-source", "sass", "--section", "SourceCounters"]
    options += ["--section", "regex:^(SpeedOfLight|LaunchStats|Occupancy)$"]  # For the person who opens the report.
    result = await _collect(command, options, metrics, report, timeout)
    instructions = read_source_page(result.output)
    if not instructions:
        raise UnavailableError(explain_failure(result))
    raw = await _run(["--import", str(report), "--page", "raw"], timeout)
    return Counters(metrics=read_raw_page(raw.output), instructions=instructions, report_path=str(report))


def explain_failure(result: ProcessResult) -> str:
    """Why a run gave no counters, and how to get them."""
    for pattern, note in _REFUSALS.items():
        if re.search(pattern, result.output):
            return note
    lines = [line.strip() for line in result.output.splitlines() if line.strip()]
    errors = [line for line in lines if line.startswith("==ERROR==") and "application returned" not in line]
    targets = [line for line in lines if not line.startswith(("==", '"'))]
    cause = (errors[:1] or targets[-1:] or lines[-1:] or [f"it ended with status {result.status}"])[0]
    return f"ncu collected no counters: {re.sub(r'^==[A-Z]+== ', '', cause).rstrip('.')}. Check it with `kopt doctor`."


async def _collect(
    command: Sequence[str], options: Sequence[str], metrics: Sequence[str], report: Path, timeout: float
) -> ProcessResult:
    target = report.as_posix().replace("%", "%%")  # ncu expands macros such as %p in this path.
    arguments = [*_COLLECTION, *options, "--metrics", ",".join(metrics), "--export", target]
    while True:
        result = await _run([*arguments, *command], timeout)
        if not (unknown := _OPTIONAL.search(result.output)) or unknown[1] not in arguments:
            return result
        del arguments[(index := arguments.index(unknown[1])) : index + 2]


async def _run(arguments: Sequence[str], timeout: float) -> ProcessResult:
    program = find_tool("ncu")
    if program is None:
        raise UnavailableError(_MISSING)
    # ncu reads settings and kernel renames from its working folder.
    with tempfile.TemporaryDirectory(prefix="kopt-ncu-") as folder:
        try:
            return await run_tool([program, *_OUTPUT, *arguments], timeout, Path(folder))
        except TimeoutError:
            raise UnavailableError(f"ncu did not finish in {timeout:.0f} s. Profile at a smaller shape.") from None
        except OSError as error:
            raise UnavailableError(f"{program} does not start: {error.strerror}. Install it again.") from None


def read_number(text: str) -> float | None:
    """None for `n/a`, `nan`, `no data` and any other text."""
    match = _NUMBER.fullmatch(text.strip())
    if match is None:
        return None
    return float(re.sub(r"[^-\d]", "", match["whole"]) + "." + (match["decimals"] or "0"))


def read_raw_page(output: str) -> dict[str, float]:
    """The metrics of the first launch on the page."""
    rows = (next(csv.reader([line])) for line in output.splitlines() if line.startswith('"'))
    names = next((row for row in rows if row[0] == "ID"), [])
    values = next((row for row in rows if row[0]), [])  # The row of units has no ID.
    numbers = {name: read_number(value) for name, value in zip(names, values, strict=False) if "__" in name}
    return {name: number for name, number in numbers.items() if number is not None}


def read_source_page(output: str) -> tuple[InstructionCounters, ...]:
    """The instructions that ran or were waited at, with offsets from the kernel's first."""
    rows = {int(row["Address"], 16): row for row in _instruction_rows(output)}
    start = min(rows, default=0)
    instructions = (_instruction(address - start, rows[address]) for address in sorted(rows))
    return tuple(instruction for instruction in instructions if instruction.requests or instruction.stalls)


def _instruction_rows(output: str) -> Iterator[dict[str, str]]:
    names: list[str] = []
    for line in output.splitlines():
        # Not the csv module: this page leaves quotes in source text unescaped.
        cells = line.strip().removesuffix(",")[1:-1].split('","')
        if "Address" in cells:
            names = cells
        elif len(cells) == len(names):
            row = dict(zip(names, cells, strict=True))  # Of two `Source` columns the last, the machine code, wins.
            if row["Address"].startswith("0x"):
                yield row


def _instruction(offset: int, row: dict[str, str]) -> InstructionCounters:
    def count(column: str) -> int:
        cell = row.get(column, "0")
        return 0 if cell == "0" else int(read_number(cell) or 0)

    reasons = (name for name in row if name.startswith("stall_") and "Not Issued" not in name)
    return InstructionCounters(
        offset=offset,
        text=_PREDICATE.sub("", row.get("Source", "")).strip(),
        requests=count("Instructions Executed"),
        active_lanes=count("Thread Instructions Executed"),
        working_lanes=count("Predicated-On Thread Instructions Executed"),
        bits=count("Access Size"),
        sectors=count("L2 Theoretical Sectors Global"),
        ideal_sectors=count("L2 Theoretical Sectors Global Ideal"),
        wavefronts=count("L1 Wavefronts Shared"),
        ideal_wavefronts=count("L1 Wavefronts Shared Ideal"),
        stalls={name.removeprefix("stall_"): samples for name in reasons if (samples := count(name))},
    )
