"""The names by which a model knows a run's versions, and what conversations learn of each other's.

`2.3` is the third version of conversation 2. Unlike a version's number, that does not depend on how the tuner and the
other conversations were timed, so a recorded reply means the same when it is replayed.
"""

import re
from collections import defaultdict

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.run import Version
from kopt_daemon.search.agent.tools import ToolCallError
from kopt_daemon.search.journal import Journal, gain, is_rejected

_MOST_NEWS = 24
_FOR_USERS = re.compile(
    r"(?<![\w-])--[a-z][a-z\d-]{2,}|`// kopt: (arg|shapes|assume|instance)|`kopt \w|capture the program"
)


class ToolState(Frozen):
    """What one conversation's tools remember. It is stored with each turn."""

    round: int = 1
    lead: str = ""
    """The method that the round starts from."""
    versions: tuple[int, ...] = ()
    """The numbers of its versions, in the order of their names."""
    earlier: int = 0
    """How many of them it did not make in this round."""
    current: int = 0
    tunables: dict[str, tuple[str, ...]] = {}
    notes: str = ""
    seen: int = 0
    """The number of the first version that it has not heard of."""


class NamedVersions:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.states: defaultdict[int, ToolState] = defaultdict(ToolState)
        """By conversation."""

    @property
    def best(self) -> Version:
        offer = self._journal.run.offer
        return self._journal.versions[offer.version if offer else 0]

    def find(self, name: str, conversation: int) -> Version:
        numbers = self._numbers() | {"": self.states[conversation].current, "best": self.best.number, "original": 0}
        number = numbers.get(name.strip().lower().removeprefix("v"))
        if number is None or not 0 <= number < len(self._journal.versions):
            own = [each for each in numbers if each.startswith(f"{conversation}.")]
            raise ToolCallError(f"There is no version `{name[:20]}`. Use {', '.join(['original', 'best', *own[-8:]])}.")
        return self._journal.versions[number]

    def name(self, version: Version, conversation: int) -> str:
        """The conversation's own name for it, if it has one."""
        names = [name for name, number in self._numbers().items() if number == version.number]
        own = [name for name in names if name.startswith(f"{conversation}.")]
        return "original" if version.number == 0 else (own or names or ["best"])[-1]

    def own_best(self, conversation: int) -> Version | None:
        """With the tuner's variants of its versions."""
        own = (each for each in self._journal.judged() if each.conversation == conversation and gain(each))
        return max(own, key=lambda each: (self._journal.is_offered(each), gain(each)), default=None)

    def news(self, conversation: int, everything: bool = False) -> list[str]:
        """A line for each version of the others since it last heard, or with `everything` for any at all."""
        state, journal = self.states[conversation], self._journal
        self.states[conversation] = state.model_copy(update={"seen": len(journal.versions)})
        named, since = set(self._numbers().values()), 0 if everything else state.seen
        fresh = [each for each in journal.judged() if each.number >= since]
        fresh = [each for each in fresh if everything or each.conversation != conversation]
        # Another's typing mistakes teach nothing.
        told = [each for each in fresh if each.number in named and each.outcome and each.outcome.verdict != "invalid"]
        lines = [f"- {self.name(each, conversation)}: {brief(each)}" for each in told[-_MOST_NEWS:]]
        if any(map(journal.is_offered, fresh)):
            lines.append(f"- `best` is now, by the {self.best.author}: {brief(self.best)}")
        return lines

    def _numbers(self) -> dict[str, int]:
        states = self.states.items()
        return {f"{owner}.{at}": number for owner, state in states for at, number in enumerate(state.versions, 1)}


def for_model(reason: str) -> str:
    """Without the sentences that advise a flag, an annotation or a capture, none of which a model can give."""
    lines = (re.split(r"(?<=\.) (?=[A-Z-])", line) for line in reason.split("\n"))
    return "\n".join(
        " ".join([first, *(each for each in rest if not _FOR_USERS.search(each))]) for first, *rest in lines
    )


def brief(version: Version) -> str:
    assert version.outcome, "only judged versions are told of"
    if is_rejected(version):
        return (
            f"{version.method}. {version.outcome.verdict}: {' '.join(for_model(version.outcome.reason).split())[:200]}"
        )
    return f"{version.method}. " + (f"{gain(version):.2f}x." if gain(version) else "Verified, not timed.")
