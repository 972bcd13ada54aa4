"""Runs compute-sanitizer, and reduces its report to one check."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Literal, NamedTuple, TypeAlias

from kopt_daemon.core.outcome import Check
from kopt_daemon.toolchain.process import ProcessResult, find_tool, run_tool

SanitizerTool: TypeAlias = Literal["memcheck", "racecheck", "synccheck"]
Separates: TypeAlias = Callable[[int, int], bool]
"""Whether a barrier always lies between the instructions at two offsets, so that they cannot race."""

_PREFIX = "========="
_FOUND_ERRORS = 9
_PLACE = re.compile(r" at .*?\+?0x[0-9a-f]+(?: in (?P<file>.+?):(?P<line>\d+))?(?= \[|:|$)")
_RACING_ACCESS = re.compile(r" access at (?:.*\+)?0x([0-9a-f]+)")
_DEVICE_FRAME = re.compile(r"Device Frame:.* in (?P<file>.+?):(?P<line>\d+)$")
_NOISE = re.compile(r"^(Error|Warning): | \[\d+ hazards?\]|Access (to|at) 0x\w+| (to|at) 0x\w+")
_SUMMARY = re.compile(r"ERROR SUMMARY: (?P<errors>\d+) error|RACECHECK SUMMARY: .*\((?P<races>\d+) error")
_WIDE_SHARED_READ = re.compile(r"Invalid __shared__ read of size (?:8|12|16)\b")
_REFUSAL = re.compile(r"not supported|Failed to initialize|Internal Sanitizer Error|Unable to find|attachable", re.I)


class Access(NamedTuple):
    is_write: bool
    file: str
    """The file's name alone. With no line information, the instruction's offset."""
    line: int


class Race(NamedTuple):
    accesses: tuple[Access, Access]
    is_error: bool
    """A race within a warp is only a warning."""
    detail: str


class Report(Check):
    races: tuple[Race, ...] = ()
    """Every race, from a run of racecheck that came to its end."""
    has_wide_shared_read: bool = False
    """Its first fault is a read of shared memory, several words wide."""


async def sanitize(
    tool: SanitizerTool,
    command: Sequence[str],
    timeout: float,
    excluded: Sequence[str] = (),
    separates: Separates | None = None,
) -> Report:
    """Checks the kernels that `command` launches, other than those whose mangled names start with one of `excluded`."""
    program = find_tool("compute-sanitizer")
    if program is None:
        return _not_run(tool, "compute-sanitizer was not found; install the CUDA toolkit or set CUDA_HOME")
    # With no limit, false alarms and old races cannot hide a new one.
    options = [
        "--tool",
        tool,
        "--error-exitcode",
        str(_FOUND_ERRORS),
        "--print-limit",
        "0" if tool == "racecheck" else "4",
    ]
    options += ["--show-backtrace", "device"]
    # Driver calls that fail on purpose, such as probes for a symbol, are no fault of the kernel.
    options += ["--report-api-errors", "no"]
    if excluded:
        options += ["--kernel-name-exclude", f"regex=^({'|'.join(excluded)})"]
    try:
        return read_report(tool, await run_tool([program, *options, *command], timeout), separates)
    except TimeoutError:
        return _not_run(tool, f"it did not finish in {timeout:g} s")
    except OSError as error:
        return _not_run(tool, f"{program} does not start: {error.strerror}")


def read_report(tool: SanitizerTool, result: ProcessResult, separates: Separates | None = None) -> Report:
    """A check passes only on the tool's own word that it found nothing, from a target that ran to its end."""
    reports = _reports(result.output)
    faults = [report for report in reports if any(map(_PLACE.search, report))]
    summary = _SUMMARY.search(result.output)
    if real := list(filter(None, (_without_false_races(each, separates) for each in faults))):
        is_whole = summary and result.status in (0, _FOUND_ERRORS)
        races = dict.fromkeys(race for each in real if is_whole for race in _races(each))
        is_wide = bool(_WIDE_SHARED_READ.search(real[0][0]))
        detail = _describe(real[0])
        return Report(name=tool, status="failed", detail=detail, races=tuple(races), has_wide_shared_read=is_wide)
    if refusal := next((line for report in reports for line in report if _REFUSAL.search(line)), None):
        return _not_run(tool, f"compute-sanitizer cannot check this device: {refusal.removeprefix('Error: ')}")
    if summary and faults and result.status in (0, _FOUND_ERRORS):
        return Report(name=tool, status="passed", detail="it reports only accesses that a block-wide barrier separates")
    if summary and int(summary["errors"] or summary["races"]):
        return Report(name=tool, status="failed", detail=reports[0][0])
    if summary and result.status == 0:
        return Report(name=tool, status="passed")
    own = [line for line in result.output.splitlines() if line.strip() and not line.startswith(_PREFIX)]
    cause = own[-1] if own else reports[0][0] if reports else "it printed nothing"
    return _not_run(tool, f"the run under compute-sanitizer ended with status {result.status}: {cause.strip()}")


def _without_false_races(report: list[str], separates: Separates | None) -> list[str]:
    """A race report names one access, and then each that races with it. Empty if none of them can."""
    offsets = [int(access[1], 16) for line in report if (access := _RACING_ACCESS.search(line))]
    if separates is None or len(offsets) < 2:
        return report
    accesses = [line for line in report if _RACING_ACCESS.search(line)]
    racing = [line for line, offset in zip(accesses[1:], offsets[1:], strict=True) if not separates(offsets[0], offset)]
    return [accesses[0], *racing] if racing else []


def _races(report: list[str]) -> Iterator[Race]:
    def access(line: str) -> Access:
        place, offset = _PLACE.search(line), _RACING_ACCESS.search(line)
        assert offset
        where = (PurePath(place["file"]).name, int(place["line"])) if place and place["file"] else (offset[1], 0)
        return Access("Write access" in line, *where)

    lines = [line for line in report if _RACING_ACCESS.search(line)]
    for line in lines[1:]:
        yield Race((access(lines[0]), access(line)), report[0].startswith("Error"), _describe([lines[0], line]))


def _not_run(tool: str, cause: str) -> Report:
    return Report(name=tool, status="not run", detail=cause)


def _reports(output: str) -> list[list[str]]:
    """Each message of the tool, with the indented lines that continue it."""
    reports: list[list[str]] = []
    for line in output.splitlines():
        text = line.removeprefix(_PREFIX)
        if text == line or text.strip() in ("", "COMPUTE-SANITIZER"):
            continue
        if text.startswith("  ") and reports:
            reports[-1].append(text.rstrip()[1:])
        else:
            reports.append([text.strip()])
    return reports


def _describe(report: list[str]) -> str:
    """One sentence, with places as lines, and without the addresses that differ from run to run."""
    lines = (_PLACE.sub(_place, line) for line in report if "backtrace" not in line and " Frame:" not in line)
    parts = dict.fromkeys(_NOISE.sub("", line).strip() for line in lines)
    sentence = " ".join(list(parts)[:5])
    # A fault inside a helper, such as atomicAdd, is placed in its header: the outermost frame is the kernel's line.
    callers = [_place(frame) for line in report if (frame := _DEVICE_FRAME.search(line))]
    return f"{sentence}; called{callers[-1]}" if callers and callers[-1] not in sentence else sentence


def _place(match: re.Match[str]) -> str:
    return f" at {PurePath(match['file']).name}:{match['line']}" if match["file"] else ""
