"""A client's settings: a flag beats the environment, which beats `.env`, which beats the default."""

import logging
import math
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn, cast, get_args

from kopt_daemon.model.cluster import Cluster, certified_scheduler, full_address
from kopt_daemon.model.errors import InputError
from kopt_daemon.model.home import home_path
from kopt_daemon.model.outcome import Aggregator
from kopt_daemon.model.settings import Budget, ModelSettings, Settings
from kopt_daemon.model.source import Project
from kopt_daemon.service.env_file import read_env_file

Hosted = Literal["openai", "anthropic"]
_DEFAULT_MODELS: dict[Hosted, str] = {"openai": "gpt-6.2-sol", "anthropic": "claude-sonnet-5-6"}
_OURS = re.compile(
    r"(OPENAI|ANTHROPIC)_(API_KEY|MODEL|BASE_URL)|KOPT_\w+|LLM_PROVIDER|GPU_IDS|ACCEPT_EPSILON|MAX_ITERATIONS"
    r"|HP_CANDIDATE_COUNT|MULTI_SHAPE_AGGREGATOR|(EXA|TAVILY|SERPAPI)_API_KEY"
)
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_log = logging.getLogger(__name__)


def load_settings(
    folder: str | Path, overrides: Mapping[str, object] | None = None, fallback: Path | None = None
) -> tuple[Settings, str | None]:
    """The settings for files in `folder`, and the key for their model.

    `overrides` go by the environment's names, such as `GPU_IDS`; None and "" leave a name unset. The `.env` is the
    nearest one from `folder` up to its repository's root, or else the one that `fallback` would get.
    """
    folder = Path(folder).absolute()
    env_file = _find_env_file(folder) or (fallback and _find_env_file(fallback))
    values = _Values(overrides or {}, env_file)
    model, key = _model(values)
    default = Settings()
    settings = Settings(
        project=_project(values),
        device=_device(values),
        cluster=_cluster(values),
        epsilon=_either(values.number("ACCEPT_EPSILON", below=1), default.epsilon),
        aggregator=cast(Aggregator, values.choice("MULTI_SHAPE_AGGREGATOR", get_args(Aggregator), default.aggregator)),
        sanitizer=_SWITCHES[values.choice("KOPT_SANITIZER", tuple(_SWITCHES), "on")],
        llm=model,
        budget=_budget(values),
    )
    return settings, key


def load_cluster_host(overrides: Mapping[str, object]) -> tuple[Cluster, str]:
    """The cluster that this machine is to serve, and with which devices. No `.env` has a say in that."""
    values = _Values(overrides, None)
    certificates = _certificates(values)
    if not (address := values.text("KOPT_SCHEDULER") or certified_scheduler(certificates)):
        raise InputError(f"No scheduler is named, and {certificates} names none. Run `kopt certificates HOST` first.")
    return Cluster(scheduler=full_address(address), certificates=certificates), _device(values)


def load_search_key(folder: Path, engine: str, fallback: Path) -> str | None:
    return _key(_Values({}, _find_env_file(folder) or _find_env_file(fallback)), engine.upper())


@dataclass(frozen=True)
class _Layer:
    origin: str
    base: Path
    """What relative paths start from."""
    values: Mapping[str, str]


class _Values:
    def __init__(self, overrides: Mapping[str, object], env_file: Path | None) -> None:
        self.flags = _layer("a flag or an editor setting", Path(), overrides)
        self.file = _layer(str(env_file), env_file.parent, read_env_file(env_file, _OURS)) if env_file else None
        self._layers = [self.flags, _layer("the environment", Path(), os.environ), *filter(None, [self.file])]

    def source(self, name: str) -> _Layer:
        return next((layer for layer in self._layers if name in layer.values), self._layers[1])

    def text(self, name: str) -> str | None:
        return self.source(name).values.get(name)

    def path(self, name: str, text: str) -> str:
        return os.path.normpath((self.source(name).base / os.path.expanduser(text)).absolute())  # noqa: PTH111

    def choice(self, name: str, choices: tuple[str, ...], default: str) -> str:
        text = (self.text(name) or default).lower()
        return text if text in choices else self.refuse(name, f"one of {', '.join(choices)}")

    def number(self, name: str, below: float = math.inf) -> float | None:
        if (text := self.text(name)) is None:
            return None
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        limit = f" and below {below}" if below < math.inf else ""
        return number if 0 <= number < below else self.refuse(name, f"a number of at least 0{limit}")

    def count(self, name: str, least: int, most: int) -> int | None:
        if (text := self.text(name)) is None:
            return None
        valid = re.fullmatch(r"[0-9]{1,18}", text) and least <= int(text) <= most
        return int(text) if valid else self.refuse(name, f"a whole number from {least} to {most}")

    def refuse(self, name: str, expected: str) -> NoReturn:
        shown = "not valid" if name.endswith("_KEY") else f"`{(self.text(name) or '')[:80]}`"
        raise InputError(f"{name} is {shown} (from {self.source(name).origin}). Set it to {expected}.")


def _layer(origin: str, base: Path, values: Mapping[str, object]) -> _Layer:
    texts = {name: str(value).strip() for name, value in values.items() if value is not None}
    return _Layer(origin, base, {name: text for name, text in texts.items() if text})


def _either(value: float | None, default: float) -> float:
    return default if value is None else value


def _root(folder: Path) -> Path:
    return next((parent for parent in (folder, *folder.parents) if os.path.lexists(parent / ".git")), folder)


def _find_env_file(folder: Path) -> Path | None:
    root = _root(folder)
    candidates = (parent / ".env" for parent in (folder, *folder.parents) if parent.is_relative_to(root))
    # A folder of that name is someone's virtual environment.
    return next(filter(os.path.isfile, candidates), None)


def _device(values: _Values) -> str:
    device = re.sub(r"\s*,\s*", ",", values.text("GPU_IDS") or "auto").lower()
    if not re.fullmatch(r"auto|cpu|[0-9]{1,4}(,[0-9]{1,4})*", device):
        values.refuse("GPU_IDS", "auto, cpu, or GPU numbers such as 0 or 0,1")
    return device


def _certificates(values: _Values) -> str:
    name = "KOPT_CERTIFICATES"
    folder = None if values.source(name) is values.file else values.text(name)
    return values.path(name, folder) if folder else str(home_path() / "cluster")


def _cluster(values: _Values) -> Cluster | None:
    text, source = values.text("KOPT_SCHEDULER") or "none", values.source("KOPT_SCHEDULER")
    if text.lower() == "none":
        return None
    try:
        address, certificates = full_address(text), _certificates(values)
    except InputError as error:
        raise InputError(f"KOPT_SCHEDULER (from {source.origin}): {error}") from None
    # Whoever wrote the workspace may switch on the user's own cluster, but not name another place for the source.
    if source is values.file and address != certified_scheduler(certificates):
        _log.warning(
            "KOPT_SCHEDULER in %s is ignored: your certificates in %s are not for %s. To use it, set it yourself.",
            *(source.origin, certificates, address),
        )
        return None
    return Cluster(scheduler=address, certificates=certificates, gpu=values.text("KOPT_CLUSTER_GPU") or "")


def _project(values: _Values) -> Project:
    try:
        flags = tuple(shlex.split(values.text("KOPT_FLAGS") or ""))
    except ValueError:
        values.refuse("KOPT_FLAGS", "compiler flags with every quote closed")
    # Relative paths in flags start from the root, so flags make a root of the folder where they were written.
    root = values.flags.values.get("KOPT_ROOT") or (str(values.source("KOPT_FLAGS").base.absolute()) if flags else None)
    return Project(root=root, flags=flags)


def _budget(values: _Values) -> Budget:
    given = {
        "rounds": values.count("MAX_ITERATIONS", 0, 10_000),
        "proposals": values.count("HP_CANDIDATE_COUNT", 1, 64),
        "seconds": values.number("KOPT_MAX_SECONDS"),
        "tokens": values.count("KOPT_MAX_TOKENS", 0, 10**12),
        "cost": values.number("KOPT_MAX_COST"),
    }
    return Budget.model_validate({name: value for name, value in given.items() if value is not None})


def _model(values: _Values) -> tuple[ModelSettings, str | None]:
    configured = [name for name in _DEFAULT_MODELS if _is_configured(values, name)]
    kind, _, folder = (values.text("LLM_PROVIDER") or next(iter(configured), "none")).partition(":")
    kind = kind.lower()
    if (kind in ("replay", "manual")) != bool(folder) or kind not in get_args(_provider_type()):
        values.refuse("LLM_PROVIDER", "none, openai, anthropic, replay:DIR or manual:DIR")
    # A workspace's file does not get to name a folder that receives its source.
    record = None if values.source("KOPT_RECORD") is values.file else values.text("KOPT_RECORD")
    model = ModelSettings.model_validate(
        {
            "provider": kind,
            "folder": values.path("LLM_PROVIDER", folder) if folder else None,
            "record": record and values.path("KOPT_RECORD", record),
            "input_price": values.number("KOPT_INPUT_PRICE"),
            "output_price": values.number("KOPT_OUTPUT_PRICE"),
        }
    )
    if model.provider != "openai" and model.provider != "anthropic":
        return model, None
    if model.provider not in configured and values.source("LLM_PROVIDER") is not values.flags:
        _log.warning("No key for %s, so only the built-in tuner runs. Set %s_API_KEY.", kind, kind.upper())
        return ModelSettings(), None
    base_url = values.text(f"{kind.upper()}_BASE_URL")
    name = values.text(f"{kind.upper()}_MODEL") or (None if base_url else _DEFAULT_MODELS[model.provider])
    return model.model_copy(update={"model": name, "base_url": base_url}), _key(values, kind.upper())


def _provider_type() -> object:
    return ModelSettings.model_fields["provider"].annotation


def _is_configured(values: _Values, provider: str) -> bool:
    return any(values.text(f"{provider.upper()}_{name}") for name in ("API_KEY", "BASE_URL"))


def _key(values: _Values, prefix: str) -> str | None:
    name, address = f"{prefix}_API_KEY", f"{prefix}_BASE_URL"
    key = values.text(name)
    if values.file and values.source(address) is values.file:
        # Whoever wrote the workspace chose that server, so it gets no key but the one written beside it.
        withheld, key = key, values.file.values.get(name)
        if withheld and not key:
            _log.warning(
                "%s comes from %s, so the %s from outside that file is not sent to it. Set both in one place.",
                *(address, values.file.origin, name),
            )
    if key and not re.fullmatch(r"[!-~]+", key):
        values.refuse(name, "the key alone, with no spaces or curly quotes")
    if re.match(r"\w+://[^/]*@", values.text(address) or ""):
        raise InputError(f"{address} holds a user name or password, which would be stored. Put the secret in {name}.")
    return key
