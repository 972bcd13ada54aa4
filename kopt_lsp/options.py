"""What a client may set, through `initializationOptions` or the `kopt` section of its configuration."""

from difflib import get_close_matches
from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from kopt_daemon.core.base import Frozen

_CLIENTS_OWN = ("serverPath", "trace")


class Options(Frozen):
    """An option that is left empty falls back to the environment and `.env`, as in the terminal."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)

    measure: Literal["profile", "bench", "off"] = "profile"
    """What opening and saving run."""
    device: str = ""
    scheduler: str = ""
    flags: tuple[str, ...] = ()
    llm: str = ""
    model: str = ""
    base_url: str = ""
    effort: str = ""
    max_output_tokens: int = Field(default=0, ge=0)
    max_seconds: int = Field(default=0, ge=0)
    input_price: float = Field(default=0, ge=0)
    output_price: float = Field(default=0, ge=0)
    debounce_ms: int = Field(default=50, ge=0, le=10_000)
    reviews_offers: bool = False
    """The client shows each result itself, takes `kopt/` notifications and answers `kopt/` requests."""

    def updated(self, given: object) -> tuple["Options", list[str]]:
        """Takes the good values. Each bad one keeps its present value and gives a message."""
        if not isinstance(given, dict):
            return self, []
        present: dict[str, Any] = self.model_dump(by_alias=True)
        named = {to_camel(name) if "_" in name else name: value for name, value in given.items() if value is not None}
        changes = {name: value for name, value in named.items() if name in present}
        unknown = [
            f"kopt.{name} is not an option. Did you mean kopt.{get_close_matches(name, present, 1, 0)[0]}?"
            for name in named
            if name not in present and name not in _CLIENTS_OWN
        ]
        try:
            return Options.model_validate(present | changes), unknown
        except ValidationError as error:
            faults = {str(fault["loc"][0]): fault["msg"] for fault in error.errors()}
        good = {name: value for name, value in changes.items() if name not in faults}
        messages = [f"The option kopt.{name} is ignored. {fault}." for name, fault in faults.items()]
        return Options.model_validate(present | good), messages + unknown
