"""Why a candidate is rejected, as a value, and the one place where that is put into words."""

from enum import Enum, auto
from typing import Literal

from kopt_daemon.core.errors import KoptError
from kopt_daemon.core.outcome import Check


class Cause(Enum):
    MISMATCH = auto()
    """Its outputs have other values."""
    MARGINAL = auto()
    """A mismatch so small that it counts only if other seeds repeat it."""
    TIMEOUT = auto()
    FAULT = auto()
    """It crashes, cannot be launched, races, or changes or returns what it should not."""
    EXCEPTION = auto()
    """It raises an error, which the detail quotes."""
    ANALYSIS = auto()
    """Its code shows a fault at a shape that was not run. The detail is in whole sentences."""
    SANITIZER = auto()
    """The detail quotes compute-sanitizer or what stands in for it, which reports a check of its own."""
    UNCHECKED = auto()
    """It shows no fault, but a check that it needs could not be made. The detail is in whole sentences."""
    BUILD = auto()
    """It cannot be parsed, compiled or imported. The detail quotes the error."""
    RULE = auto()
    """It does what no candidate may, such as replacing a timer, so its outputs do not matter."""
    VACUOUS = auto()
    """No difference was seen, but a constant would have passed too. The detail is in whole sentences."""


class RejectedError(KoptError):
    """Ends a trial early. It never leaves the gate, which turns it into an `Outcome`."""

    def __init__(self, cause: Cause, detail: object, case: object = "") -> None:
        super().__init__(cause, str(detail))
        self.cause, self.detail, self.case = cause, str(detail), str(case)
        self.inputs = ""
        """What was special about a Python call's inputs, such as "with large inputs"."""
        self.instance, self.host_iterations = "", 0
        """Which of a kernel's builds failed, if it has several."""

    @property
    def verdict(self) -> Literal["wrong", "invalid", "unverified"]:
        if self.cause in (Cause.VACUOUS, Cause.UNCHECKED):
            return "unverified"
        return "invalid" if self.cause in (Cause.BUILD, Cause.RULE) else "wrong"

    def __str__(self) -> str:
        """As a clause of another sentence."""
        if self.case:
            return f"at {self.case}: {self.detail}"
        return f"{self.inputs}, {self.detail}" if self.inputs else self.detail

    def sentence(self) -> str:
        text = str(self)
        if self.cause not in (Cause.ANALYSIS, Cause.SANITIZER, Cause.VACUOUS, Cause.UNCHECKED):
            starts_with_quote = self.cause in (Cause.EXCEPTION, Cause.BUILD) and not (self.case or self.inputs)
            text = f"{text}." if starts_with_quote else f"{text[:1].upper()}{text[1:]}."
        if not self.instance:
            return text
        count = self.host_iterations
        when = f", after {count} turn{'s' * (count > 1)} of the host's loop" if count else ""
        return f"In `{self.instance}`{when}: {text}"

    def failed_checks(self) -> tuple[Check, ...]:
        name = {"wrong": "outputs", "invalid": "rules", "unverified": "tight comparison"}[self.verdict]
        has_own = self.cause in (Cause.SANITIZER, Cause.UNCHECKED)
        return () if has_own else (Check(name=name, status="failed", detail=self.sentence()),)
