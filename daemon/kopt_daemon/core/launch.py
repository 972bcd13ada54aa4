"""A launch plan bound to one shape: plain numbers that a device can run."""

from typing import Literal, TypeAlias

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.element import Element
from kopt_daemon.core.shape import Shape

Dim3: TypeAlias = tuple[int, int, int]

WORKSPACE_ALIGNMENT = 256
TENSOR_MAP_BYTES = 128


class LaunchAttributes(Frozen):
    """What `<<<...>>>` cannot say."""

    cluster: Dim3 | None = None
    """The blocks in each cluster, where the launch gives them and not the kernel's `__cluster_dims__`."""
    cooperative: bool = False

    def __bool__(self) -> bool:
        return bool(self.cluster or self.cooperative)


class LaunchConfig(Frozen):
    grid: Dim3
    block: Dim3
    shared_bytes: int = 0
    attributes: LaunchAttributes = LaunchAttributes()

    def __str__(self) -> str:
        cluster = f" in clusters of {self.attributes.cluster}" if self.attributes.cluster else ""
        cooperative = " (cooperative)" if self.attributes.cooperative else ""
        return f"<<<{self.grid}, {self.block}, {self.shared_bytes}>>>{cluster}{cooperative}"


class Given(Frozen):
    """Contents that a capture or a `setup` function gave, in place of generated ones."""

    path: str
    """A file that starts with them."""
    shape: Shape | None = {}
    """The one shape at which they hold; None for any."""
    known: int | None = None
    """The bytes that the file gives. A larger buffer repeats them if floats, or else the last, as for offsets."""
    steers: bool = True
    """They decide addresses or loops, or may."""


class Relocation(Frozen):
    """Where a stretch of the program's memory lies in a buffer, for the stored pointers that lead into it."""

    address: int
    size: int
    buffer: str
    offset: int


class Texture(Frozen):
    """How a texture or surface object shows a buffer. The numbers are the driver's own."""

    kind: Literal["linear", "pitched", "array"]
    format: int
    channels: int
    extent: Dim3
    """In texels, with 0 for an axis that it lacks."""
    pitch: int
    """The bytes from one row to the next."""
    flags: int = 0
    """An array's."""
    sampling: str | None = None
    """The start of a `CUDA_TEXTURE_DESC`, in hex. None for a surface."""


class Setup(Frozen):
    """A Python function of the dimensions that returns arrays by buffer name."""

    location: str
    """`/absolute/file.py:function`."""
    unsized: tuple[str, ...] = ()
    """The buffers whose extent is known only once it has run."""


class Allocation(Frozen):
    name: str
    element: Element
    count: int
    """Elements, not items: four for each `float4`."""
    alignment: int
    values: tuple[float, float] | None = None
    symbol: str | None = None
    axes: tuple[int, ...] = ()
    given: Given | None = None
    captured: Given | None = None
    """The program's own contents, for the cases that ask for them. The other cases take `given`, or draw their own."""
    holds_pointers: bool = False
    texture: Texture | None = None
    """The kernel gets this object's handle in place of a pointer."""
    offsets: bool = False
    """The contents are sorted, from the first of `values` to the second."""
    distinct: bool = False
    """Each of `values` is drawn at most once."""
    integer_lanes: tuple[bool, ...] = ()
    """For each element of a struct that mixes floats with integers, whether it is an integer."""
    lead: int = 0
    """The elements before the one that the kernel's pointer points at."""

    @property
    def size(self) -> int:
        return self.count * self.element.size


class Memset(Frozen):
    """Sets the first `size` bytes of a buffer before the kernel starts."""

    buffer: str
    value: int
    size: int


class Pointer(Frozen):
    buffer: str | None
    """None passes a null pointer."""
    offset: int = 0
    """The bytes that the program, or a candidate's host code, adds to it."""


class Value(Frozen):
    element: Element
    value: int | float


class TensorMap(Frozen):
    """The arguments of `cuTensorMapEncodeTiled`. Only the driver can encode them, once the address is known."""

    data_type: int
    base: Pointer
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for each axis but the first."""
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    options: tuple[int, int, int, int]
    """The interleave, swizzle, L2 promotion and out-of-bounds fill."""


class Struct(Frozen):
    size: int
    fields: tuple[tuple[int, Pointer | Value | TensorMap], ...]
    """Each field with its byte offset."""


Argument: TypeAlias = Pointer | Value | Struct | TensorMap


class KernelStep(Frozen):
    instance: str
    """One of `Program.names`."""
    geometry: LaunchConfig
    arguments: tuple[Argument, ...]
    opt_in: int = 0
    """The dynamic shared memory that the host has allowed it by then."""


class MemoryStep(Frozen):
    """A memset, or a copy within the device."""

    target: Pointer
    source: Pointer | int
    size: int


class Steps(LaunchConfig):
    """What a candidate's host code does in place of one launch. As a geometry, it is that of its largest launch."""

    steps: tuple[KernelStep | MemoryStep, ...]
    workspace: tuple[Allocation, ...] = ()

    @property
    def launches(self) -> list[KernelStep]:
        return [each for each in self.steps if isinstance(each, KernelStep)]


class SequenceStep(Frozen):
    """Each number is a position among the arguments of the kernel that stands for the sequence."""

    kind: Literal["launch", "memset", "copy"]
    arguments: tuple[int, ...]
    """Of a memset or a copy: the target, the value or the source, and the size."""
    kernel: str = ""
    """One that ends in `<>` takes the template arguments of the kernel that stands for the sequence."""
    geometry: tuple[int, int] | None = None
    """Its grid and block, each a `dim3`. None for the launch's own."""


class LaunchSequence(Frozen):
    """Neighbouring launches, memsets and copies that together are the original. See workload/sequence.py."""

    kernel: str
    steps: tuple[SequenceStep, ...]
    private: tuple[int, ...] = ()
    """The pointers that no other argument can overlap."""
    scratch: tuple[int, ...] = ()
    """Those of them whose memory nothing else sees. It is not compared, and a candidate finds it poisoned."""

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.kernel for each in self.steps if each.kernel))


class SequenceConfig(LaunchConfig):
    """The geometry of an original that is a sequence, by which the runner plays its steps."""

    sequence: LaunchSequence


class Launch(Frozen):
    shape: Shape
    buffers: tuple[Allocation, ...]
    arguments: tuple[Argument, ...]
    geometry: LaunchConfig
    memsets: tuple[Memset, ...] = ()
    setup: Setup | None = None
    """Still to be run for this launch."""
    relocations: tuple[Relocation, ...] = ()
    """In the order of their addresses."""
    captured_us: float = 0.0
    """What it took in the program, if that is known."""

    @property
    def sequence(self) -> LaunchSequence | None:
        return self.geometry.sequence if isinstance(self.geometry, SequenceConfig) else None

    @property
    def scratch(self) -> list[str]:
        return self.buffers_at(self.sequence.scratch if self.sequence else ())

    def buffers_at(self, positions: tuple[int, ...]) -> list[str]:
        passed = (self.arguments[at] for at in positions)
        return [each.buffer for each in passed if isinstance(each, Pointer) and each.buffer]

    @property
    def has_captured(self) -> bool:
        return any(buffer.captured for buffer in self.buffers)

    @property
    def has_plain_pointers(self) -> bool:
        """Whether the kernel reaches memory only through arguments that point where their buffers do."""
        passed = (each for top in self.arguments for _, each in (top.fields if isinstance(top, Struct) else [(0, top)]))
        is_shifted = any(isinstance(each, Pointer) and each.offset for each in passed)
        return not (is_shifted or self.relocations or any(buffer.texture for buffer in self.buffers))

    @property
    def size(self) -> int:
        return sum(buffer.size for buffer in self.buffers)
