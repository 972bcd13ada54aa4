"""Checks each setting, and gives `Settings` as plain data. What is unset is left out, for its default to apply."""

import logging
import re
import shlex
from typing import get_args

from kopt_daemon.model.choices import Aggregator, ProviderName
from kopt_daemon.model.errors import InputError
from kopt_daemon.model.home import home_path
from kopt_daemon.service.framing import Json
from kopt_daemon.service.setting_layers import Layers

_DEFAULT_MODELS = {"openai": "gpt-6.2-sol", "anthropic": "claude-sonnet-5-6"}
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_log = logging.getLogger(__name__)


def settings_data(values: Layers) -> tuple[Json, str | None]:
    """The settings, and the key for their model."""
    model, key = _model(values)
    settings = {
        "project": _project(values),
        "device": device_of(values),
        "cluster": _cluster(values),
        "epsilon": values.number("ACCEPT_EPSILON", below=1),
        "aggregator": values.choice("MULTI_SHAPE_AGGREGATOR", get_args(Aggregator)),
        "sanitizer": _SWITCHES.get(values.choice("KOPT_SANITIZER", tuple(_SWITCHES)) or ""),
        "llm": model,
        "budget": _budget(values),
    }
    return _without_unset(settings), key


def device_of(values: Layers) -> str:
    device = re.sub(r"\s*,\s*", ",", values.text("GPU_IDS") or "auto").lower()
    if not re.fullmatch(r"auto|cpu|[0-9]{1,4}(,[0-9]{1,4})*", device):
        values.refuse("GPU_IDS", "auto, cpu, or GPU numbers such as 0 or 0,1")
    return device


def certificates_of(values: Layers) -> str:
    name = "KOPT_CERTIFICATES"
    folder = None if values.source(name) is values.file else values.text(name)
    return values.path(name, folder) if folder else str(home_path() / "cluster")


def _cluster(values: Layers) -> Json | None:
    text, source = values.text("KOPT_SCHEDULER") or "none", values.source("KOPT_SCHEDULER")
    if text.lower() == "none":
        return None
    from kopt_daemon.model.cluster import certified_scheduler, full_address

    try:
        address, certificates = full_address(text), certificates_of(values)
    except InputError as error:
        raise InputError(f"KOPT_SCHEDULER (from {source.origin}): {error}") from None
    # Whoever wrote the workspace may switch on the user's own cluster, but not name another place for the source.
    if source is values.file and address != certified_scheduler(certificates):
        _log.warning(
            "KOPT_SCHEDULER in %s is ignored: your certificates in %s are not for %s. To use it, set it yourself.",
            *(source.origin, certificates, address),
        )
        return None
    return {"scheduler": address, "certificates": certificates, "gpu": values.text("KOPT_CLUSTER_GPU") or ""}


def _project(values: Layers) -> Json:
    try:
        flags = tuple(shlex.split(values.text("KOPT_FLAGS") or ""))
    except ValueError:
        values.refuse("KOPT_FLAGS", "compiler flags with every quote closed")
    # Relative paths in flags start from the root, so flags make a root of the folder where they were written.
    root = values.flags.values.get("KOPT_ROOT") or (str(values.source("KOPT_FLAGS").base.absolute()) if flags else None)
    return {"root": root, "flags": flags}


def _budget(values: Layers) -> Json:
    given = {
        "rounds": values.count("MAX_ITERATIONS", 0, 10_000),
        "proposals": values.count("HP_CANDIDATE_COUNT", 1, 64),
        "seconds": values.number("KOPT_MAX_SECONDS"),
        "tokens": values.count("KOPT_MAX_TOKENS", 0, 10**12),
        "cost": values.number("KOPT_MAX_COST"),
    }
    return _without_unset(given)


def _model(values: Layers) -> tuple[Json, str | None]:
    configured = [name for name in _DEFAULT_MODELS if _is_configured(values, name)]
    kind, _, folder = (values.text("LLM_PROVIDER") or next(iter(configured), "none")).partition(":")
    kind = kind.lower()
    if (kind in ("replay", "manual")) != bool(folder) or kind not in get_args(ProviderName):
        values.refuse("LLM_PROVIDER", "none, openai, anthropic, replay:DIR or manual:DIR")
    # A workspace's file does not get to name a folder that receives its source.
    record = None if values.source("KOPT_RECORD") is values.file else values.text("KOPT_RECORD")
    model = {
        "provider": kind,
        "folder": values.path("LLM_PROVIDER", folder) if folder else None,
        "record": record and values.path("KOPT_RECORD", record),
        "input_price": values.number("KOPT_INPUT_PRICE"),
        "output_price": values.number("KOPT_OUTPUT_PRICE"),
    }
    if kind not in _DEFAULT_MODELS:
        return model, None
    if kind not in configured and values.source("LLM_PROVIDER") is not values.flags:
        _log.warning("No key for %s, so only the built-in tuner runs. Set %s_API_KEY.", kind, kind.upper())
        return {}, None
    base_url = values.text(f"{kind.upper()}_BASE_URL")
    name = values.text(f"{kind.upper()}_MODEL") or (None if base_url else _DEFAULT_MODELS[kind])
    return model | {"model": name, "base_url": base_url}, key_of(values, kind.upper())


def _without_unset(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _is_configured(values: Layers, provider: str) -> bool:
    return any(values.text(f"{provider.upper()}_{name}") for name in ("API_KEY", "BASE_URL"))


def key_of(values: Layers, prefix: str) -> str | None:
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
