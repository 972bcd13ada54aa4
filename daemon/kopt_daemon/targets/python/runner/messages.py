"""What passes between the daemon and its workers. Tensors do not: they lie in the shared buffer."""

from typing import Literal, TypeAlias, get_args

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.outcome import Check

GrownCase: TypeAlias = Literal["doubled", "wide", "tall"]
FunctionCase: TypeAlias = Literal["integers", "unread", "misaligned", "in place", "ragged", GrownCase]
"""Only a function has callers of its own who may bring these. A benchmark's problem rules them out."""
EdgeCase: TypeAlias = Literal[
    "extreme", "masked", "nan", "zeros", "shifted", "overflowing", "empty", "sliced", "transposed", FunctionCase
]
"""In the order in which they run. `extreme` comes first, or a NaN would pass for an output that varies."""
Contents: TypeAlias = Literal["own", "signed", "large", "small"] | EdgeCase
EDGE_CASES: tuple[EdgeCase, ...] = get_args(EdgeCase)
FUNCTION_CASES: tuple[EdgeCase, ...] = get_args(FunctionCase)
GROWN_CASES: tuple[EdgeCase, ...] = get_args(GrownCase)
OTHER_SIZES: tuple[EdgeCase, ...] = ("ragged", *GROWN_CASES)
LAYOUTS: tuple[EdgeCase, ...] = ("sliced", "transposed", "misaligned")
OTHER_FORMS: tuple[EdgeCase, ...] = (*LAYOUTS, "empty", "in place", *OTHER_SIZES)
"""An entry may hand these to the reference, and may refuse some."""
VACUOUS_SHARE = 0.5
"""A comparison that allows more than this share of the output's size shows nothing."""
CallMode: TypeAlias = Literal["watched", "held", "timed"]
"""`watched` poisons new memory and records launches. `held` makes the inputs arrive late on the stream."""
Extent: TypeAlias = tuple[int, int]
"""The start and the size of some bytes of the shared buffer."""


class MemoryShortError(UnavailableError):
    """The device is full. Other trials may be the cause."""


class TensorView(Frozen):
    """A tensor within one of a list of storages."""

    storage: int
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    parameter: bool = False


class CallSpec(Frozen):
    """One call's inputs, and the places for its outputs. The shared buffer's descriptor travels beside it."""

    buffer_id: int
    """Rises when the shared buffer is replaced by a larger one."""
    buffer_size: int
    extents: tuple[Extent, ...]
    inputs: tuple[TensorView, ...]
    outputs: tuple[TensorView, ...]
    outline: str
    """The containers around the outputs."""
    coalesced: tuple[int, ...]
    """The numbers of the sparse outputs that have no entry twice."""
    skeleton: bytes
    """The pickled arguments without their tensors. The daemon never opens it."""
    contents: Contents
    input_bytes: int
    single_precision: bool
    """An input or a weight is fp32, so that TF32 would matter."""
    stateful: bool
    """The reference's answers depend on its earlier calls, so it must get every call that an entry gets."""


class Sample(Frozen):
    """A candidate worker's account of one call."""

    microseconds: float = 0.0
    stray_microseconds: float = 0.0
    """How long the GPU went on working after the default stream had finished."""
    violation: str | None = None
    """A rule that the call broke."""
    refusal: str | None = None
    """The error that it raised for inputs that it may decline."""
    launches: int = 0
    swallowed: str | None = None
    """An error from building or launching a kernel, which the entry caught."""
    countable: bool = True
    interpreted: bool = False
    parameters: dict[str, str] = {}
    configurations: int = 0
    """The most that one of its kernels lets Triton's autotuner choose from."""
    changes: dict[str, str] = {}
    """What it did to its arguments, other than writing to their memory."""


class CallComparison(Frozen):
    """The reference worker's view of what a call left in the shared buffer."""

    difference: str | None = None
    in_values: bool = False
    """The difference lies in the outputs' values, and not in what the call did to its inputs."""
    task_check: Check | None = None
    share: float = 0.0
    """The widest tolerance that was applied, as a share of the output's size."""
    constant_outputs: tuple[bool, ...] = ()
    """For each output, whether one constant would have passed every call since the problem's own inputs."""
    by_properties: bool = False
    """The task accepts several answers, so only its own check judged the values."""
