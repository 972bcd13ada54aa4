"""The findings that need no GPU. Each rule says nothing rather than guess."""

from kopt_daemon.analysis.predict.context import Context
from kopt_daemon.analysis.predict.memory_rules import wasteful_accesses
from kopt_daemon.analysis.predict.resource_rules import accidental_fp64, register_spills, underfilled
from kopt_daemon.analysis.ptx.sliced import slice_kernel
from kopt_daemon.model.build import Prepared
from kopt_daemon.model.device import DeviceFacts
from kopt_daemon.model.finding import Finding
from kopt_daemon.model.launch import Launch


def predict(prepared: Prepared, launch: Launch | None, facts: DeviceFacts) -> tuple[Finding, ...]:
    findings = list(register_spills(prepared))
    binary = prepared.builds[0].binary if prepared.builds else None
    if binary and launch and (kernel := slice_kernel(binary.ptx, binary.entry)):
        context = Context(prepared, binary, kernel, launch)
        findings += (*underfilled(context, facts), *wasteful_accesses(context), *accidental_fp64(context))
    return tuple(sorted(findings, key=lambda finding: finding.line))
