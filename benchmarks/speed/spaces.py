"""The two spaces that both tuners sweep. The values are those of each file's `tune` annotation."""

from dataclasses import dataclass
from pathlib import Path

SIDE = 4096


@dataclass(frozen=True)
class Space:
    name: str
    block: tuple[str, str]
    """The constants that give the block's size."""
    tile: tuple[str, str]
    """Those that give the elements which a block covers."""
    lead: float
    """The target: kopt's rate over Kernel Tuner's."""

    @property
    def file(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.cu")


SPACES = (
    Space("blocks", ("BLOCK_X", "BLOCK_Y"), ("BLOCK_X", "BLOCK_Y"), 10),
    Space("tiles", ("TILE", "ROWS"), ("TILE", "TILE"), 3),
)
