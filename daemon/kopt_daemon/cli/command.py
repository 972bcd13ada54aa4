"""What a command is: a function from options to an answer. The terminal and the MCP server both run them."""

import importlib
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from kopt_daemon.model.events import Report
from kopt_daemon.model.settings import Settings
from kopt_daemon.model.source import Source
from kopt_daemon.service.client import DaemonClient
from kopt_daemon.service.protocol import KernelRequest, Request, ResultT
from kopt_daemon.service.settings import load_settings
from kopt_daemon.source.embedded.heading import is_python, is_view
from kopt_daemon.source.files import read_source

if TYPE_CHECKING:
    from kopt_daemon.cli.screen import Screen


@dataclass(frozen=True)
class Answer:
    data: dict[str, Any]
    """What `--json` prints."""
    draw: Callable[["Screen"], None]
    status: int = 0


@dataclass(frozen=True)
class Session:
    options: Namespace
    client: DaemonClient
    report: Report

    async def run(self) -> Answer | None:
        module, _, function = self.options.run_command.partition(":")
        answer: Answer | None = await getattr(importlib.import_module(f"{__package__}.{module}"), function)(self)
        return answer

    async def call(self, request: Request[ResultT]) -> ResultT:
        if isinstance(request, KernelRequest) and is_python(request.source.path) and not is_view(request.source.text):
            from kopt_daemon.cli.embedded import call_on_strings

            return cast(ResultT, await call_on_strings(request, self.call))
        return await self.client.call(request, self.report)

    def flags(self) -> dict[str, object]:
        """The settings that flags override."""
        given = {name: value for name, value in vars(self.options).items() if name.isupper() and value is not None}
        # A command that asks no model is not held up by a model's settings.
        return given if "LLM_PROVIDER" in self.options else given | {"LLM_PROVIDER": "none"}

    def settings(self, folder: Path, overrides: dict[str, object] | None = None) -> tuple[Settings, str | None]:
        settings, key = load_settings(folder, self.flags() | (overrides or {}), fallback=Path.cwd())
        includes = [f"-I{Path(each).expanduser().absolute()}" for each in getattr(self.options, "includes", None) or ()]
        defines = [f"-D{each}" for each in getattr(self.options, "defines", None) or ()]
        project = settings.project.model_copy(update={"flags": (*settings.project.flags, *includes, *defines)})
        return settings.model_copy(update={"project": project}), key

    def kernel_fields(self) -> dict[str, Any]:
        """The fields of a `KernelRequest`, and the key where the command asks a model."""
        source = open_source(self.options.file)
        settings, key = self.settings(Path(source.path).parent)
        fields = {"source": source, "settings": settings, "kernel": self.options.kernel, "line": self.options.line}
        return fields | {"shapes": getattr(self.options, "shapes", None)} | ({"api_key": key} if key else {})


def plain_path(path: str | Path) -> Path:
    """Absolute and free of `..`, so that a file has one name in the store."""
    absolute = Path(path).expanduser().absolute()
    return absolute.parent.resolve() / absolute.name if ".." in absolute.parts else absolute


def open_source(path: str | Path) -> Source:
    return read_source(plain_path(path))


def short_path(path: str) -> str:
    file, here = Path(path), Path.cwd()
    return str(file.relative_to(here)) if file.is_relative_to(here) else path
