"""The commands that set kopt up: `doctor`, `daemon`, `trust`, `--version`, and those that run a cluster."""

import asyncio
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from kopt_daemon import __version__
from kopt_daemon.cli.command import Answer, Session, open_source
from kopt_daemon.cli.requests import plain_path, setting_flags
from kopt_daemon.cli.views import status_word
from kopt_daemon.core.cache import cache_limit
from kopt_daemon.core.choices import KEY_SETTINGS
from kopt_daemon.core.errors import InputError, KoptError, UnavailableError
from kopt_daemon.core.settings import Cluster, Settings, certified_scheduler, full_address
from kopt_daemon.devices.cluster.clusters import require_extra
from kopt_daemon.service import trust as records
from kopt_daemon.service.client import daemon_status, stop_daemons
from kopt_daemon.service.protocol import CheckRequest, DeviceRequest, StatusRequest, StoreStatusRequest
from kopt_daemon.service.setting_layers import SERVER_SETTINGS, Layer, Layers
from kopt_daemon.service.settings import certificates_of, cloned_file, device_of, has_provider
from kopt_daemon.source.preprocessing.headers import project_folders
from kopt_daemon.toolchain.toolkit import cuda_major

_TOOLS = {
    "ncu": "Not found, so bottlenecks come from timing and prediction alone. Install Nsight Compute.",
    "compute-sanitizer": "Not found, so its checks are reported as not run. Install the CUDA toolkit.",
    "nvcc": "Not found, so no host code can be run, and NVRTC has no fallback. Install nvidia-cuda-nvcc.",
}


async def version(_session: Session) -> Answer:
    return Answer({"version": __version__}, lambda screen: screen.line(f"kopt {__version__}"))


async def daemon(session: Session) -> Answer:
    if session.options.action == "stop":
        stopped = await stop_daemons()
        said = f"Stopped the daemon (pid {', '.join(map(str, stopped))})." if stopped else "No daemon is running."
        return Answer({"pid": None, "stopped": stopped}, lambda screen: screen.line(said))
    status = await (session.call(StatusRequest()) if session.options.action == "start" else daemon_status())
    if status is None:
        return Answer({"pid": None}, lambda screen: screen.line("No daemon is running. Any command starts one."))
    work = f"working on {', '.join(status.jobs)}" if status.jobs else "idle"
    said = f"The daemon (pid {status.pid}) is {work}, up {status.uptime_seconds:.0f} s. Its log is {status.log}."
    return Answer(status.model_dump(mode="json"), lambda screen: screen.line(said))


async def doctor(session: Session) -> Answer:
    """Reports, and so succeeds, whatever is missing. Each probe describes what it found, or raises with the fix."""
    probes: dict[str, Callable[[Session], Awaitable[str]]] = {"daemon": _daemon, "store": _store, "NVRTC": _compiler}
    probes |= {"GPU": _gpu} | {name: partial(_tool, name) for name in _TOOLS} | {"C++": _host_compiler, "model": _model}
    checks = []
    for name, probe in probes.items():
        try:
            checks.append({"name": name, "status": "ok", "detail": await probe(session)})
        except KoptError as error:
            checks.append({"name": name, "status": "missing", "detail": str(error)})
    rows = [[check["name"], status_word(check["status"]), check["detail"]] for check in checks]
    data = {"version": __version__, "checks": checks}
    return Answer(data, lambda screen: screen.table(["Part", "Status", "Detail"], rows))


async def _daemon(session: Session) -> str:
    status = await session.call(StatusRequest())
    return f"pid {status.pid}, log {status.log}"


async def _store(session: Session) -> str:
    status = await session.call(StoreStatusRequest())
    return status.path + "".join(f"; a damaged one was set aside as {path}" for path in status.set_aside)


async def _compiler(session: Session) -> str:
    request = CheckRequest(source=open_source(Path(__file__).with_name("probe.cu")), settings=Settings(device="cpu"))
    (kernel,) = (await session.call(request)).kernels
    if not kernel.compiles:
        raise UnavailableError(f"It cannot compile a trivial kernel. Reinstall kopt-lsp. {kernel.reason}")
    return metadata.version("nvidia-cuda-nvrtc" if cuda_major() == 13 else "nvidia-cuda-nvrtc-cu12")


async def _gpu(session: Session) -> str:
    settings = session.settings(Path.cwd())[0]
    # Asking for the first GPU by number makes the daemon say why there is none.
    device = settings.device if settings.cluster else settings.device.replace("auto", "0")
    facts = await session.call(DeviceRequest(settings=Settings(device=device, cluster=settings.cluster)))
    where = f", through {settings.cluster.scheduler}" if settings.cluster else ""
    if not facts.is_gpu:
        raise UnavailableError(f"The CPU device is selected{where}, which verifies but never times. Use a GPU.")
    return f"{facts.name}, {facts.arch}, {facts.memory_bytes / 2**30:.0f} GiB, driver {facts.driver}{where}"


async def _tool(name: str, _session: Session) -> str:
    from kopt_daemon.toolchain.process import find_tool

    if path := find_tool(name):
        return path
    raise UnavailableError(_TOOLS[name])


async def _host_compiler(_session: Session) -> str:
    from kopt_daemon.toolchain.host_compiler import find_compiler

    command, wanted = find_compiler().command, shlex.split(os.environ.get("CXX", ""))
    note = "; CXX is passed over, as it names no GCC" if wanted and shutil.which(wanted[0]) != command[0] else ""
    return f"{' '.join(command)}, for the CPU device, dry runs, indirect launches and new host code{note}"


async def _model(session: Session) -> str:
    model = session.settings(Path.cwd(), {"LLM_PROVIDER": None})[0].llm
    if model.untrusted:
        raise UnavailableError(f"{model.untrusted.file} names {model.untrusted.server}. To allow it, run `kopt trust`.")
    if model.provider == "none":
        raise UnavailableError(f"None is set, so only the built-in tuner runs. Set {KEY_SETTINGS}.")
    return " ".join(filter(None, (model.provider, model.model, model.server, model.folder))) + " (not contacted)"


async def trust(session: Session) -> Answer:
    path = plain_path(session.options.path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Name the project's folder.")
    folder = path if path.is_dir() else path.parent
    if session.options.revoke:
        files = [str(file) for file in records.revoke(folder)]
        said = f"No longer trusted: {', '.join(files)}." if files else "Nothing in this project was trusted."
        return Answer({"revoked": files}, lambda screen: screen.line(said))
    entries, lines = [], []
    for file, values in _cloned_files(folder):
        records.trust(Path(file.origin), records.servers_digest(file.values))
        named = [name for name in SERVER_SETTINGS if name in file.values]
        settings = [name if name.endswith("_KEY") else f"{name}={file.values[name]}" for name in named]
        entries.append({"file": file.origin, "settings": settings})
        lines.append(f"Trusted {file.origin}, until it changes one of these: {', '.join(settings)}.")
        if has_provider(values.users_own()):
            lines.append("Your own provider still comes first, for as long as it is set.")
    said = "\n".join(lines) or "No .env that came with this project names a server, so there is nothing to trust."
    return Answer({"trusted": entries}, lambda screen: screen.line(said))


def _cloned_files(folder: Path) -> list[tuple[Layer, Layers]]:
    """The folder's own, or at a repository's root those of its other folders, if it has none."""
    nearest = Layers({}, folder)
    if file := cloned_file(nearest):
        return [(file, nearest)]
    below = project_folders(folder, folder) if (folder / ".git").exists() else ()
    others = (Layers({}, Path(each)) for each, names in below if ".env" in names)
    return [(file, values) for values in others if values.file_root == folder and (file := cloned_file(values))]


async def certificates(session: Session) -> Answer:
    cluster, _ = _cluster_host(session)
    if not cluster.encrypted:
        raise InputError("A tcp:// address uses no certificates. Write it as HOST or HOST:PORT.")
    require_extra("cryptography")
    from kopt_daemon.devices.cluster.certificates import write_certificates

    expiry = write_certificates(Path(cluster.certificates), cluster.scheduler)
    said = (
        f"Wrote {cluster.certificates}, valid until {expiry:%Y-%m-%d}. Whoever holds it can run code on the cluster.\n"
        "Copy it to each machine, then run `kopt scheduler` on the scheduler's host and `kopt worker` on each GPU host."
        f"\nClients set KOPT_SCHEDULER={cluster.scheduler}"
    )
    data = {"folder": cluster.certificates, "scheduler": cluster.scheduler, "expires": expiry}
    return Answer(data, lambda screen: screen.line(said))


async def scheduler(session: Session) -> None:
    cluster, _ = _cluster_host(session)
    require_extra()
    from kopt_daemon.devices.cluster.nodes import run_scheduler

    await _until_signalled(run_scheduler(cluster, session.options.listen, _say))


async def worker(session: Session) -> None:
    cluster, device = _cluster_host(session)
    cache_limit()
    require_extra()
    from kopt_daemon.devices.cluster.nodes import run_workers
    from kopt_daemon.targets.local import LocalExecutors

    machine = LocalExecutors()
    try:
        await _until_signalled(run_workers(cluster, machine, device, session.options.listen, _say))
    finally:
        await machine.close()


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


async def _until_signalled(serving: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(serving)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        await task


def _cluster_host(session: Session) -> tuple[Cluster, str]:
    """The cluster that this machine is to serve, and with which devices. No `.env` has a say in that."""
    values = Layers(setting_flags(session.options))
    certificates = certificates_of(values)
    if not (address := values.text("KOPT_SCHEDULER") or certified_scheduler(certificates)):
        raise InputError(f"No scheduler is named, and {certificates} names none. Run `kopt certificates HOST` first.")
    return Cluster(scheduler=full_address(address), certificates=certificates), device_of(values)
