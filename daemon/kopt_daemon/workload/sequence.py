"""An original that is several launches, memsets and copies in a row.

The source has one kernel in their place, with all their arguments and all their code. That is planned and traced as any
other kernel, and candidates are edits of it. But it never runs: the runner plays the steps, with the real kernels.
"""

from typing import Any

from kopt_daemon.core.base import digest
from kopt_daemon.core.build import Binary, Build
from kopt_daemon.core.launch import LaunchSequence
from kopt_daemon.source.slices.slicing import code_fingerprint
from kopt_daemon.toolchain.nvrtc import compile_program
from kopt_daemon.workload.planning import KernelCompiler, KernelError


def as_sequence(target: KernelCompiler, learned: dict[str, Any]) -> dict[str, Any]:
    """What was learned of a kernel, with the project's sequence in each build if that kernel stands for it."""
    sequence, builds = target.project.sequence, learned.get("builds")
    if not (sequence and builds and sequence.kernel == target.kernel.qualified_name):
        return learned
    if fixed := builds[0].plan.fixed_geometry:
        return {**learned, "builds": (), "reason": f"These launches must stay as they are: {fixed}."}
    return {**learned, "builds": [_with_steps(target, build, sequence) for build in builds]}


def _with_steps(target: KernelCompiler, build: Build, sequence: LaunchSequence) -> Build:
    arguments = build.instance.removeprefix(sequence.kernel)
    steps = tuple(
        each.model_copy(update={"kernel": each.kernel.removesuffix("<>") + arguments})
        if each.kernel.endswith("<>")
        else each
        for each in sequence.steps
    )
    sequence = sequence.model_copy(update={"steps": steps})
    program = target.slice((*build.program.names, *sequence.kernels))
    if not isinstance(binary := compile_program(program, target.card.arch), Binary):
        raise KernelError(binary)
    fingerprint = digest(build.fingerprint, code_fingerprint(program.text), sequence.model_dump_json())
    plan = build.plan.model_copy(update={"sequence": sequence})
    return build.model_copy(update={"program": program, "binary": binary, "plan": plan, "fingerprint": fingerprint})
