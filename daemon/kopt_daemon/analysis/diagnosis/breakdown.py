"""Where Python code spends its time, in words, for a person or a model."""

from kopt_daemon.analysis.diagnosis.text import describe
from kopt_daemon.model.breakdown import Breakdown, KernelShare
from kopt_daemon.model.wording import counted, format_latency

_MOST_KERNELS = 12
_MOSTLY_IDLE = 0.7


def summarize(breakdown: Breakdown) -> list[str]:
    """The call as a whole: its time, how much of that the GPU works, and what its data alone would take."""
    timing, launches = breakdown.timing, sum(kernel.calls for kernel in breakdown.kernels)
    if not breakdown.device.is_gpu:
        return [
            f"One call takes {format_latency(timing.median_us)} by the wall clock, on the CPU. Under the profiler, its "
            f"{counted(launches, 'PyTorch operator')} took {format_latency(breakdown.busy_us)}."
        ]
    lines = [f"One call takes {format_latency(timing.median_us)}."]
    if breakdown.kernels:
        lines[0] += f" Under the profiler, its {counted(launches, 'kernel')} took {format_latency(breakdown.busy_us)}."
        if breakdown.busy_us < _MOSTLY_IDLE * timing.median_us:
            lines.append("For much of the call the GPU waits for launches. Fewer kernels and less Python would help.")
    if breakdown.least_us:
        lines.append(
            f"Its inputs, parameters and outputs hold {breakdown.least_bytes / 1e6:,.1f} MB. Moving each byte once "
            f"takes {format_latency(breakdown.least_us)} at this card's measured bandwidth."
        )
    return lines


def describe_breakdown(breakdown: Breakdown, text: str) -> str:
    """For a model's prompt, with the lines of `text` that it cites."""
    shown, source = breakdown.kernels[:_MOST_KERNELS], text.split("\n")
    lines = [f"At {breakdown.timing.label}:"] if breakdown.timing.shape else []
    lines += [*summarize(breakdown), "", *map(_describe_kernel, shown)]
    cited = {kernel.line for kernel in shown}
    if shown and (diagnosis := shown[0].diagnosis) and diagnosis.bound:
        lines += ["", f"Of `{shown[0].name}`:", describe(diagnosis)]
        cited |= {finding.line for finding in diagnosis.findings} | set(diagnosis.line_shares)
    numbers = sorted(number for number in cited if number and number <= len(source))
    return "\n".join([*lines, "", *(f"line {number}: `{source[number - 1].strip()}`" for number in numbers)])


def _describe_kernel(kernel: KernelShare) -> str:
    facts = [
        kernel.operator if kernel.operator != kernel.name else "",
        f"from line {kernel.line}" if kernel.line else "",
        f"{kernel.calls} times" if kernel.calls > 1 else "",
        f"launched {kernel.geometry} with {kernel.registers} registers a thread" if kernel.geometry else "",
    ]
    return ", ".join(
        [f"- {kernel.share:.0%}, {format_latency(kernel.total_us)}: `{kernel.name[:120]}`", *filter(None, facts)]
    )
