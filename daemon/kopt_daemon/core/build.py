"""From a slice of source to something that runs."""

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.device import CPU, DeviceFacts
from kopt_daemon.core.errors import Remedy
from kopt_daemon.core.finding import Finding
from kopt_daemon.core.outcome import MissedLine
from kopt_daemon.core.plan import Launcher, LaunchPlan
from kopt_daemon.core.source import Kernel, Project, Source

MISSING_HEADER_NOTE = "// left out: "
"""Starts a line of `Program.text` that names a header which was not found, or is for the host alone."""
INSTANCE_NAMES = "__nv_name_map"
"""The file in which a compiler places an error in one of `Program.names`."""


def compiled_path(path: str) -> str:
    """What `#line` calls a file in `Program.text`. ptxas cannot read a name that holds a double quote."""
    return path.replace('"', "'")


class Libraries(Frozen):
    """The headers from outside the project that a kernel's file includes. A slice keeps only those that NVRTC has."""

    defines: tuple[str, ...] = ()
    """The project's macros that configure them, each as after `#define`."""
    headers: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    """The project's include path, which is searched last."""

    def preamble(self) -> str:
        includes = (f"#if __has_include(<{name}>)\n#include <{name}>\n#endif\n" for name in self.headers)
        return "".join((*(f"#define {each}\n" for each in self.defines), *includes))


class Program(Frozen):
    """Device code that stands alone: project headers are inlined, with `#line` kept; only toolkit includes remain."""

    text: str
    names: tuple[str, ...]
    """Name expressions to resolve: the kernel instance first, such as `conv2d<3>`, then any variables."""
    flags: tuple[str, ...] = ()
    libraries: Libraries = Libraries()
    """For a second try, where the text does not compile alone."""
    architectures: tuple[str, ...] = ()
    """Those that the project's flags name, which say whether `sm_90` means `sm_90a`."""


class Resources(Frozen):
    registers: int = 0
    shared_bytes: int = 0
    stack_bytes: int = 0
    spill_bytes: int = 0


class Binary(Frozen):
    arch: str
    """Such as `sm_90`, or `cpu`, whose image is a shared library."""
    image: bytes
    symbols: dict[str, str]
    """The linker's name for each of `Program.names`, in the same order."""
    ptx: str = ""
    resources: Resources = Resources()
    log: str = ""
    library: "Binary | None" = None
    """The kernels of a library such as CUB, which a candidate's host code launches beside its own."""

    @property
    def entry(self) -> str:
        return next(iter(self.symbols.values()))


class CompileFailure(Frozen):
    message: str
    """The first error, as `file:line: text`."""
    log: str
    file: str | None = None
    line: int | None = None
    text: str = ""
    """What `message` says after the place, up to `advice`."""
    advice: str = ""
    """The end of `message`, where kopt adds to the compiler's words."""


class HostCode(Frozen):
    """Host code, as text that each machine builds for itself."""

    program: Program
    arch: str = ""
    """Set where it takes nvcc, as device-wide CUB does. Otherwise its kernels have no bodies, and g++ builds it."""
    is_original: bool = False
    """It is cut out of the project's own launchers. What it may not call is then stubbed, and not refused."""


class HostBranch(Frozen):
    probe: int
    file: str
    line: int
    is_on_device: bool = False
    """It is in a functor for a library's kernel, where no probe can report."""


class Operator(Frozen):
    """A candidate's host code in place of the launch. `Build.launcher` has the inputs that it takes."""

    host: HostCode
    key: str
    """Covers its code, and all that it is told of the card and its kernels."""
    branches: tuple[HostBranch, ...]
    """Those that must run."""
    binaries: dict[str, Binary]
    """For each of `Program.names` that it can launch, the build's binary with that entry. They hold no image."""
    library: dict[str, Binary]
    """The same for the kernels of `Binary.library`."""
    has_stream: bool
    card: DeviceFacts
    claimed_arch: str = ""
    """The architecture that it is told of, in a build variant that runs another one's code."""


class Build(Frozen):
    """One instance of a kernel at one launch site, compiled, with the plan that runs it."""

    program: Program
    binary: Binary
    plan: LaunchPlan
    fingerprint: str
    """Covers the code, the launch and the plan. Comments, layout and other kernels leave it alone."""
    launcher: Launcher | None = None
    """Gives a candidate's own geometry. The plan's launcher gives everything else, and an original's geometry."""
    operator: Operator | None = None
    emulated: Binary | None = None
    """The same program built for the CPU device. `binary` stays, for its PTX."""

    @property
    def runnable(self) -> Binary:
        return self.emulated or self.binary

    @property
    def instance(self) -> str:
        return self.program.names[0]

    @property
    def variables(self) -> tuple[str, ...]:
        """Those of an original, which a candidate's program names too."""
        steps = self.plan.sequence.kernels if self.plan.sequence else ()
        return tuple(name for name in self.program.names[1:] if name not in steps)


class UnplannedLaunch(Frozen):
    """A launch or an instance that the project has, and that no build stands for."""

    instance: str | None
    """As `Build.instance` would spell it; None if kopt cannot name it."""
    place: str
    reason: str


class CompiledKernel(Frozen):
    """All that kopt can learn about a kernel without running it."""

    source: Source
    project: Project
    arch: str
    card: DeviceFacts = CPU
    """What answered the launcher's questions about its device."""
    kernel: Kernel
    builds: tuple[Build, ...] = ()
    """One for each distinct instance and launch. The first is timed; all are verified."""
    unplanned: tuple[UnplannedLaunch, ...] = ()
    reason: str | None = None
    """Why `builds` is empty: the cause and the fix."""
    remedy: Remedy | None = None
    failure: CompileFailure | None = None
    resources: Resources | None = None
    findings: tuple[Finding, ...] = ()
    """Compile errors and annotation errors."""


class VariantTrial(Frozen):
    """The original and a candidate in another build variant."""

    name: str
    pair: tuple[CompiledKernel, CompiledKernel] | None
    """None if the variant cannot run on this device."""
    changed: tuple[MissedLine, ...]
    """What stays unverified unless it runs."""
