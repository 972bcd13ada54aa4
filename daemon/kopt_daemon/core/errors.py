"""Failures that a person can fix. Each message gives the cause, then the fix.

A rejected candidate is never an exception: it is a returned `Outcome`.
"""

from enum import StrEnum
from typing import Self


class Remedy(StrEnum):
    """What the user has to change or do. The terminal names a flag or a variable for it, and an editor its setting."""

    API_KEY = "api key"
    BASE_URL = "base url"
    MODEL = "model"
    OUTPUT_LIMIT = "output limit"
    SECONDS = "seconds"
    DEVICE = "device"
    SHAPES = "shapes"
    CAPTURE = "capture"
    RESUME = "resume"
    TRUST = "trust"
    RETRY = "retry"
    """The daemon stopped, and the next request starts another."""


class KoptError(Exception):
    exit_status = 3
    remedy: Remedy | None = None
    terminal_fix = ""
    """The end of the message, which an editor replaces with its own words for `remedy`."""

    @classmethod
    def of(cls, error: "KoptError") -> Self:
        """A new error with another's message and remedy."""
        made = cls(str(error))
        made.remedy, made.terminal_fix = error.remedy, error.terminal_fix
        return made

    def advise(self, remedy: Remedy, terminal_fix: str) -> Self:
        """Ends the message with a fix that names a flag, a variable or a command."""
        self.args, self.remedy, self.terminal_fix = (f"{self} {terminal_fix}",), remedy, terminal_fix
        return self


class InputError(KoptError):
    """A file, flag, shape or setting is wrong."""

    exit_status = 2

    def __init__(self, cause: str, fix: str = "") -> None:
        """Give `fix` apart from `cause` where a caller quotes the cause alone."""
        super().__init__(f"{cause} {fix}" if fix else cause)
        self.cause = cause


class LimitError(InputError):
    """The input is past one of the stated limits, so none of it is worked on."""


class SettingError(InputError):
    """A setting's value is not valid. An editor words this anew if one of its own settings gave the value."""

    setting = shown = expected = ""


class ReferenceFunctionError(InputError):
    """A `reference` function cannot be loaded, raises, or returns the wrong tensors."""


class UnavailableError(KoptError):
    """The environment lacks something: a GPU, a tool, a key, or a feature of the CPU device."""


class KilledError(UnavailableError):
    """A job's process was killed from outside, as when memory runs out. That says nothing of what it worked on."""
