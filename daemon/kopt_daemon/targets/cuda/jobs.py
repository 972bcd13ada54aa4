"""What compile workers do. Each job imports its own tools, so that the daemon never loads a compiler."""

from kopt_daemon.core.build import Binary, CompiledKernel, Program, VariantTrial
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.finding import Finding
from kopt_daemon.core.outcome import Outcome
from kopt_daemon.core.source import Kernel, Project, Source


def prepare(source: Source, kernel: Kernel, project: Project, arch: str, facts: DeviceFacts) -> CompiledKernel:
    from kopt_daemon.workload import prepare

    return prepare.prepare(source, kernel, project, arch, facts)


def prepare_candidate(original: CompiledKernel, text: str, others: tuple[Source, ...]) -> CompiledKernel | Outcome:
    from kopt_daemon.targets.cuda import candidate

    return candidate.prepare_candidate(original, text, others)


def prepare_variants(original: CompiledKernel, candidate: CompiledKernel) -> tuple[VariantTrial, ...] | Outcome:
    from kopt_daemon.targets.cuda.coverage import variants

    return variants.prepare_variants(original, candidate)


def breaks_build(original: CompiledKernel, edited: Source) -> str | None:
    from kopt_daemon.source.preprocessing.view_heading import is_view
    from kopt_daemon.source.slices.slicing import translation_units
    from kopt_daemon.toolchain import nvcc

    if is_view(edited.text):
        from kopt_daemon.targets.python.extension.splitting import breaks_launchers

        return breaks_launchers(original.source, edited)
    units = translation_units(edited, original.project)
    is_specific = nvcc.tests_suffix(edited.text, original.arch)
    archs = (original.arch.rstrip("af") + "a", original.arch) if is_specific else (original.arch,)
    failures = (nvcc.breaks_build(original.source.changes_to(edited), units, each) for each in dict.fromkeys(archs))
    return next(filter(None, failures), None)


def predict(prepared: CompiledKernel, facts: DeviceFacts) -> tuple[Finding, ...]:
    from kopt_daemon.diagnosis import diagnose
    from kopt_daemon.workload.shapes import typical_launch

    launch = typical_launch(prepared.builds[0], facts) if prepared.builds else None
    launch = None if launch and prepared.builds[0].operator else launch  # Its kernels take other arguments.
    return diagnose.predict(prepared, launch, facts)


def compile_for(program: Program, arch: str) -> Binary | None:
    """None if NVRTC refuses the program. For `cpu`, a refusal is an `UnavailableError` that names the cause."""
    if arch == "cpu":
        from kopt_daemon.toolchain.cpu_build import compile_for_cpu

        return compile_for_cpu(program)
    from kopt_daemon.toolchain.nvrtc import compile_program

    binary = compile_program(program, arch)
    return binary if isinstance(binary, Binary) else None


def warm_up() -> str:
    """Loads what a worker's first job will need, and gives the compiler's version."""
    from kopt_daemon.targets.cuda import candidate  # noqa: F401
    from kopt_daemon.toolchain import nvrtc
    from kopt_daemon.workload import prepare  # noqa: F401

    return nvrtc.toolkit_version()
