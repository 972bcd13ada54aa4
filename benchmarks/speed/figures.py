"""What a part of the benchmark reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Plan:
    device: str
    repeats: int
    keep: Path


@dataclass
class Figures:
    """Prints each figure as it arrives, so that a run that is cut short still leaves what it measured."""

    rows: list[dict[str, object]] = field(default_factory=list)
    missed: int = 0

    def add(self, name: str, value: float, unit: str, *, most: float | None = None, least: float | None = None) -> None:
        target = f"at most {most:g}" if most is not None else f"at least {least:g}" if least is not None else None
        met = (most is None or value <= most) and (least is None or value >= least)
        self.missed += not met
        self.rows.append({"name": name, "value": value, "unit": unit, "target": target, "met": target and met})
        print(f"{value:9.3f} {unit:3} {name}" + (f"  [{target}: {'met' if met else 'MISSED'}]" if target else ""))

    def profile(self, title: str, seconds: Mapping[str, float]) -> None:
        self.rows.append({"name": title, "seconds": dict(seconds)})
        print(f"{'':14}{title}:")
        for name, spent in sorted(seconds.items(), key=lambda item: -item[1]):
            if spent >= 0.001:
                print(f"{spent * 1000:22.0f} ms  {name}")


class BenchmarkError(Exception):
    """A part cannot give an honest figure."""
