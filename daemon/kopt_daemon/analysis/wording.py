"""Sentences that predicted and measured findings share."""


def _count(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{round(value, 1):g}"


def _because(stride: str | None) -> str:
    return f": neighbouring threads are {stride} elements apart." if stride else "."


def uncoalesced_message(kind: str, sectors: float, ideal: float, stride: str | None) -> str:
    return f"This {kind} touches {_count(sectors)} sectors a request where {_count(ideal)} would do{_because(stride)}"


def bank_conflict_message(kind: str, ways: float, stride: str | None) -> str:
    return f"This shared-memory {kind} has a {_count(ways)}-way bank conflict{_because(stride)}"
