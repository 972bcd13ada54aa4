"""What the rules compare: a file's declarations, sorted by what a candidate may do to them."""

from collections import Counter
from functools import cached_property

from kopt_daemon.model.source import Kernel, Source
from kopt_daemon.source.annotations import Annotations, read_annotations
from kopt_daemon.source.heads import BUILT_IN_TYPES, Kind
from kopt_daemon.source.host_rules import split_launcher
from kopt_daemon.source.launch_sites import find_launch_sites
from kopt_daemon.source.symbols import Piece, symbols_of, usage_of
from kopt_daemon.source.tokens import tokens
from kopt_daemon.source.unit import load_unit

DEVICE_SPACES = frozenset({"__device__", "__constant__", "__shared__", "__managed__"})
_BEFORE_A_TYPE = ("static", "inline", "const", "std", "::")


class FileParts:
    """One text of a file, sorted into the kernel's own code, what it may use, and everything else."""

    def __init__(self, source: Source, kernel: Kernel) -> None:
        self.source, self.kernel = source, kernel
        self.unit = load_unit(source, kernel.project)
        self.symbols = symbols_of(self.unit)
        self.sites = find_launch_sites(source, kernel)
        self.is_home = source.path == kernel.file
        self.own = self.symbols.definition(kernel) if self.is_home else []
        self.pieces = [
            piece for piece in self.symbols.pieces if piece.file is self.unit.main and not self._is_own(piece)
        ]
        self.helpers = [piece for piece in self.pieces if _is_device_code(piece)]
        self.foreign = {
            piece: split_launcher(piece, kernel.name, self.sites) for piece in self.pieces if not _is_device_code(piece)
        }
        self.arithmetic = [(piece, each) for piece, launcher in self.foreign.items() for each in launcher.arithmetic]

    @cached_property
    def annotations(self) -> Annotations:
        return read_annotations(self.source, self.kernel)

    @cached_property
    def files(self) -> list["FileParts"]:
        """The kernel's own file, then the others that use the kernel."""
        return [self, *(FileParts(view, self.kernel) for view in self.source.views()[1:])]

    def _is_own(self, piece: Piece) -> bool:
        is_prototype = piece.head.kind is Kind.KERNEL and not piece.head.has_body
        is_instance = is_prototype or piece.head.kind is Kind.INSTANTIATION
        return piece in self.own or (self.is_home and is_instance and piece.names == (self.kernel.name,))

    def changed_helpers(self, other: "FileParts") -> list[Piece]:
        """Helpers that the other version lacks in this form."""
        others = Counter((piece.scope, piece.fingerprint) for piece in other.helpers)
        extra = Counter((piece.scope, piece.fingerprint) for piece in self.helpers) - others
        return [piece for piece in self.helpers if (piece.scope, piece.fingerprint) in extra]


def _is_device_code(piece: Piece) -> bool:
    """Whether the piece runs nothing on the host by being there."""
    head, words = piece.head, usage_of(piece.text).names
    if piece.declaration is None or head.kind in (Kind.OTHER, Kind.USING_NAMESPACE):
        return True
    if not head.on_device or head.kind in (Kind.KERNEL, Kind.INSTANTIATION):
        return False
    if head.kind is Kind.TYPE:
        declares_object = head.has_body and "typedef" not in words and tokens(piece.text)[-2] not in ("}", ")")
        return piece.device_text == piece.text and not declares_object
    if head.kind is Kind.VARIABLE and words.isdisjoint(DEVICE_SPACES | {"constexpr"}):
        first = next((word for word in tokens(piece.text) if word not in _BEFORE_A_TYPE), "")
        return first in BUILT_IN_TYPES or first.endswith("_t") or first in ("dim3", "uint", "auto")
    return not ("__attribute__" in words and words & {"constructor", "destructor"})
