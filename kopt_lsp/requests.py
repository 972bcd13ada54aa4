"""What every request about a kernel tells the daemon."""

import shlex
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypedDict

from lsprotocol.types import MessageType
from pydantic.alias_generators import to_snake
from pygls.uris import to_fs_path

from kopt_daemon.core.choices import VENDORS, vendor_settings
from kopt_daemon.core.errors import InputError, KoptError
from kopt_daemon.core.settings import Settings
from kopt_daemon.core.source import Project, Source
from kopt_daemon.service.settings import load_settings
from kopt_daemon.source.text.files import read_source
from kopt_lsp.options import Options
from kopt_lsp.server import KoptServer
from kopt_lsp.snapshot import KernelSite, Snapshot


class KernelAddress(TypedDict):
    source: Source
    settings: Settings
    kernel: str
    line: int


def target(server: KoptServer, site: KernelSite) -> KernelAddress:
    """Carries the buffer's text, so what is measured is what the user sees, saved or not."""
    source = site.source
    return KernelAddress(
        source=source, settings=settings_for(server, source)[0], kernel=site.kernel.name, line=site.kernel.line
    )


def settings_for(server: KoptServer, source: Source, with_model: bool = False) -> tuple[Settings, str | None]:
    """The settings and the model's key. They are read each time, so a change to `.env` needs no restart."""
    options, root = server.options, workspace_folder(server, Path(source.path))
    overrides = {setting: getattr(options, to_snake(name)) for setting, name in options_by_setting(options).items()}
    overrides |= {"KOPT_ROOT": root or "", "KOPT_FLAGS": shlex.join(options.flags)}
    overrides |= {} if with_model else {"LLM_PROVIDER": "none"}
    warn = partial(server.tell_once, kind=MessageType.Warning)
    return load_settings(Path(source.path).parent, overrides, Path(root) if root else None, warn)


def options_by_setting(options: Options) -> dict[str, str]:
    """The options that are set, by the variable that each overrides. `editors/vscode/src/settings.ts` does the same."""
    names = {"GPU_IDS": "device", "KOPT_SCHEDULER": "scheduler", "KOPT_FLAGS": "flags", "LLM_PROVIDER": "llm"}
    names |= {"KOPT_EFFORT": "effort", "KOPT_MAX_OUTPUT_TOKENS": "maxOutputTokens", "KOPT_MAX_SECONDS": "maxSeconds"}
    names |= {"KOPT_INPUT_PRICE": "inputPrice", "KOPT_OUTPUT_PRICE": "outputPrice"}
    names |= dict.fromkeys(vendor_settings("MODEL"), "model")
    # With no vendor named, an address means a compatible server, whichever keys happen to be set.
    if (vendor := options.llm.strip().lower() or "openai") in VENDORS:
        names[f"{vendor.upper()}_BASE_URL"] = "baseUrl"
    return {setting: name for setting, name in names.items() if getattr(options, to_snake(name))}


def take_snapshot(server: KoptServer, uri: str, version: int | None, source: Source) -> Snapshot:
    try:
        project = settings_for(server, source)[0].project
    except KoptError:
        project = Project()  # The first request reports the bad setting.
    document = server.documents.get(uri)
    return Snapshot(uri, version, source, project, server.encoding, document.snapshot.ids if document else None)


def reload_if_closed(server: KoptServer, uri: str) -> None:
    """A closed document is what its file holds. One whose file is gone has no kernels."""
    if (document := server.documents.get(uri)) and not document.is_open:
        source = Source(path=document.snapshot.source.path, text="")
        with suppress(InputError):
            source = source.edited(read_source(source.path).text)
        document.snapshot = take_snapshot(server, uri, None, source)


def workspace_folder(server: KoptServer, file: Path) -> str | None:
    # The keys of `folders` are unquoted already, and would be unquoted twice.
    folders = [*(to_fs_path(each.uri) for each in server.workspace.folders.values()), server.workspace.root_path]
    return max((folder for folder in folders if folder and file.is_relative_to(folder)), key=len, default=None)
