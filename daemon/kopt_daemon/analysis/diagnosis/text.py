"""A diagnosis in words, for a person or a model."""

from kopt_daemon.model.finding import Diagnosis, Finding, Headroom
from kopt_daemon.model.shape import format_shape
from kopt_daemon.model.wording import format_latency


def describe(diagnosis: Diagnosis) -> str:
    """Short structured text for a model's prompt: conclusions and their evidence, no metric dump."""
    lines = [f"Bottleneck at {format_shape(diagnosis.shape)}: {diagnosis.label}. {diagnosis.summary}"]
    if headroom := diagnosis.headroom:
        lines.append(f"Headroom: {describe_headroom(headroom)} ({describe_work(headroom)}).")
    if diagnosis.occupancy is not None:
        lines.append(f"Occupancy: {diagnosis.occupancy:.0%}.")
    if diagnosis.line_shares:
        shares = ", ".join(f"line {line} {share:.0%}" for line, share in diagnosis.line_shares.items())
        lines.append(f"Where warps spend their time: {shares}.")
    if diagnosis.findings:
        lines.append("Findings, most important first:")
        lines += (_describe_finding(finding) for finding in diagnosis.findings)
    return "\n".join(lines)


def describe_headroom(headroom: Headroom) -> str:
    """Such as `38% of the memory limit; at best 125 µs`."""
    percent = f"{headroom.fraction:.0%}" if headroom.fraction >= 0.01 else "under 1%"
    best = format_latency(headroom.best_us)
    return f"{percent} of the {headroom.limit} limit; at best {best} {headroom.condition}".rstrip()


def describe_work(headroom: Headroom) -> str:
    """The work that sets the limit, and the rate that this card was measured to reach."""
    ceilings = headroom.ceilings
    if headroom.limit == "memory":
        return f"{headroom.bytes_moved / 1e6:,.1f} MB at this card's {ceilings.bytes_per_second / 1e9:,.0f} GB/s"
    if headroom.operations:
        return f"{headroom.operations / 1e9:,.4g} GFLOP at this card's {ceilings.fp32_per_second / 1e12:.1f} TFLOP/s"
    return "the share of cycles in which that pipe is active"


def _describe_finding(finding: Finding) -> str:
    share = f", about {finding.share:.0%} of the time" if finding.share else ""
    text = f"- line {finding.line}, {finding.code} ({finding.basis}{share}): {finding.message}"
    details = (("Evidence", finding.evidence), ("Fix", finding.fix))
    return text + "".join(f"\n  {title}: {detail}" for title, detail in details if detail)
