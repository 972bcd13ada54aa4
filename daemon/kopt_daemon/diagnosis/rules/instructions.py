"""Rules about the instructions that a line executes, and the lanes and warps that are idle meanwhile."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from kopt_daemon.core.counters import InstructionCounters
from kopt_daemon.core.element import Element
from kopt_daemon.core.finding import Finding
from kopt_daemon.core.hardware import WARP
from kopt_daemon.diagnosis import metrics
from kopt_daemon.diagnosis.evidence import GLOBAL_STALLS, Evidence, StaticEvidence
from kopt_daemon.diagnosis.rules.findings import measured, predicted, suffix_literals

_OPERATIONS = {"FFMA": 2, "FADD": 1, "FMUL": 1, "HFMA2": 2}
"""In fp32 operations' worth of time: a packed half FMA takes as long as one FFMA."""
_CONTROL = ("BRA", "EXIT", "BREAK", "CALL", "RET")
_FP64 = ("DADD", "DMUL", "DFMA", "DSETP")
_FP64_MATH = frozenset({"add", "sub", "mul", "fma", "div", "rcp", "sqrt", "rsqrt", "min", "max", "setp"})
_FP64_MESSAGE = "This line computes in double precision, though none of the kernel's buffers holds doubles."
_MATRIX_INTENSITY = 50
"""Operations a byte. Stencils and element-wise code stay below it."""
_MATRIX_REUSE = 8
_DIVISION = re.compile(r"I2F\S*\.RP ")
_DIVISION_INSTRUCTIONS = 20
_DIVERGENT = 0.72
_FP64_FIX = (
    "Unless the precision is needed, give literals an f suffix, keep variables and arguments float, and call the "
    "float functions, such as expf."
)


def count_operations(evidence: Evidence) -> int:
    return sum(map(_operations, evidence.instructions))


def _operations(instruction: InstructionCounters) -> int:
    is_move = "-RZ, RZ" in instruction.text  # The compiler loads constants through the half-precision pipe.
    return 0 if is_move else _OPERATIONS.get(instruction.opcode, 0) * instruction.working_lanes


def suits_tensor_cores(evidence: Evidence) -> bool:
    """Whether it multiplies 16-bit matrices without them: each element is loaded and multiplied many times."""
    operands = [buffer for buffer in evidence.launch.buffers if buffer.element in (Element.F16, Element.BF16)]
    if len(operands) < 2 or evidence.uses_tensor_cores:
        return False
    loaded = sum(each.working_lanes * each.bits / 8 for each in evidence.instructions)
    size = evidence.launch.size
    return count_operations(evidence) >= _MATRIX_INTENSITY * size and loaded >= _MATRIX_REUSE * size


def unused_tensor_cores(evidence: Evidence) -> Iterator[Finding]:
    if not suits_tensor_cores(evidence):
        return
    lines = {line: sum(map(_operations, found)) for line, found in evidence.by_line(_operations).items()}
    operations = sum(lines.values())
    yield measured(
        "tensor-cores-unused",
        max(lines, key=lambda line: (lines[line], evidence.line_share(line))),
        sum(map(evidence.line_share, (line for line, count in lines.items() if count >= operations / 10))),
        "This looks like a product of 16-bit matrices, but it runs on the scalar pipes while the tensor cores idle.",
        f"{operations / 1e9:,.1f} GFLOP, {operations / evidence.launch.size:,.0f} a byte, and no MMA instruction",
        "Multiply 16x16 tiles with nvcuda::wmma or mma.sync, accumulating in fp32.",
    )


def predict_fp64(static: StaticEvidence) -> Iterator[Finding]:
    """Floats widened for arithmetic in a kernel that never says `double`. sinf and printf use fp64 in other ways."""
    if any(buffer.element is Element.F64 for buffer in static.launch.buffers):
        return
    opcodes: dict[int, set[str]] = defaultdict(set)
    for instruction in static.kernel.graph.kernel.instructions:
        if "f64" in instruction.modifiers and (line := static.line_of(instruction)):
            opcodes[line].add("widen" if instruction.modifiers[-2:] == ("f64", "f32") else instruction.opcode)
    for line, used in opcodes.items():
        code = static.code_in(static.prepared.kernel.span) + static.code_in(static.span_of(line))
        if "widen" in used and used & _FP64_MATH and not re.search(r"\bdouble\b", code):
            seen = f"it compiles to fp64 {', '.join(sorted(used & _FP64_MATH))}"
            yield predicted(
                "fp64-use", line, "warning", _FP64_MESSAGE, seen, _FP64_FIX, quick_fix=suffix_literals(static, line)
            )


def accidental_fp64(evidence: Evidence) -> Iterator[Finding]:
    if evidence.holds_doubles:
        return
    for line, found in evidence.by_line(lambda each: each.opcode in _FP64 or ".F64" in each.text).items():
        samples = sum(sum(each.stalls.values()) for each in found) / max(evidence.samples, 1)
        counts = f"{sum(each.working_lanes for each in found):,} fp64 operations and conversions"
        yield measured(
            "fp64-use", line, samples - evidence.stall_share(GLOBAL_STALLS, found), _FP64_MESSAGE, counts, _FP64_FIX
        )


def integer_divisions(evidence: Evidence) -> Iterator[Finding]:
    """The hardware has none. The sequence that stands in for one starts with a conversion that rounds up."""
    issued = sum(each.requests for each in evidence.instructions)
    issue = evidence.fraction(metrics.ISSUE) or 0.0
    everything = evidence.by_line(lambda each: each.requests)
    for line, found in evidence.by_line(lambda each: each.requests and _DIVISION.match(each.text)).items():
        divisions = sum(each.requests for each in found)
        cost = min(divisions * _DIVISION_INSTRUCTIONS, sum(each.requests for each in everything[line])) / issued
        yield measured(
            "integer-division",
            _dividing_line(evidence.source_text, line),
            cost * issue,
            f"An integer / or % by a run-time value here takes about {_DIVISION_INSTRUCTIONS} instructions.",
            f"{divisions:,} divisions by a warp, about {cost:.0%} of all instructions",
            "Use shifts and masks for powers of two, take the indices from a 2-D grid, or hoist it out of the loop.",
        )


def _dividing_line(text: str, line: int) -> int:
    """The compiler files the 32-bit short cut of a 64-bit division under the statement before it."""
    nearby = enumerate(text.split("\n")[line - 1 : line + 1], line)
    return next((number for number, code in nearby if re.search("[/%]", code.partition("//")[0])), line)


def divergence(evidence: Evidence) -> Iterator[Finding]:
    issued = sum(each.requests for each in evidence.instructions)
    issue = evidence.fraction(metrics.ISSUE) or 0.0
    threads = math.prod(evidence.launch.geometry.block)
    for line, found in evidence.by_line(lambda each: each.requests).items():
        requests = sum(each.requests for each in found)
        # A branch that no lane takes has its predicate off, and is no divergence.
        lanes = sum(each.active_lanes if each.opcode in _CONTROL else each.working_lanes for each in found) / requests
        if lanes > _DIVERGENT * WARP:
            continue
        fix = "Give the work to consecutive threads, so that whole warps take the branch or skip it."
        yield measured(
            "divergence",
            line,
            (1 - lanes / WARP) * requests / issued * issue,
            f"On average only {max(lanes, 1):.0f} of a warp's 32 lanes do work on this line.",
            f"{requests / issued:.0%} of all instructions, which issue in {issue:.0%} of cycles",
            f"Make the block's {threads} threads a multiple of 32." if threads % WARP else fix,
        )


def barrier_stalls(evidence: Evidence) -> Iterator[Finding]:
    for line, stalls in evidence.blamed.items():
        if waiting := stalls["barrier"] / max(evidence.samples, 1):
            yield measured(
                "barrier-stall",
                line,
                waiting * (1 - evidence.busiest),
                f"Warps spend {waiting:.0%} of their time at this barrier, waiting for the slowest of their block.",
                f"{stalls['barrier']:,} of {evidence.samples:,} samples; the busiest unit is at {evidence.busiest:.0%}",
                "Spread the work before it evenly over the warps, do more work between barriers, or use smaller "
                "blocks; within a warp, use shuffles.",
            )
