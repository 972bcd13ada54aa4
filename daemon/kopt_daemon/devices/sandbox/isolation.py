"""Confines a process that needs the GPU and compilers, which the CPU device's allow-list would refuse it."""

import ctypes
import importlib.util
import os
import re
import resource
import shutil
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.home import home_path
from kopt_daemon.devices.sandbox.confinement import (
    ENV_FILES,
    EVERY_RIGHT,
    READ_FOLDER,
    RUN,
    around,
    check_status,
    enter_private_root,
    env_files_above,
    forbid_new_privileges,
    libc,
    limit_memory,
    machine_memory,
    restrict_to,
    without_secrets,
)
from kopt_daemon.devices.sandbox.syscall_filter import refuse_system_calls

_SYSTEM = (
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/run/opengl-driver", "/sys", "/proc"),
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share", "local")),
    *(f"/etc/{name}" for name in ("ld.so.cache", "ld.so.conf", "ld.so.conf.d", "alternatives", "passwd", "group")),
    *(f"/etc/{name}" for name in ("nsswitch.conf", "localtime", "os-release", "nvidia", "nvcc.profile")),
    *("/etc/nv_tegra_release", "/opt/nvidia/l4t-gpu-libs"),
)
_PLAIN_DEVICES = ("null", "zero", "random", "urandom")
_DEVICES = (*_PLAIN_DEVICES, "nvidia*", "dxg")
_JETSON_DEVICES = ("nvmap", "nvgpu/*/*", "nvhost-*gpu", "nvhost-ctrl", "host1x-fence", "dri/renderD*")
"""What CUDA opens there. The other nvhost nodes are cameras and codecs."""
_EDITABLE_PACKAGES = ("kopt_daemon", "torch", "triton", "tilelang")
# Linux's capabilities. Each set of them is a bit mask.
_DAC_READ_SEARCH, _SYS_ADMIN, _PERFMON = 1 << 2, 1 << 21, 1 << 38
_VERSION = 0x20080522
_PR_SET_DUMPABLE = 4
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_FIRST_WITH_PERFMON = 565
_CANNOT_DROP = "capabilities cannot be dropped"


class SandboxConfig(Frozen):
    """Where a process may read and write."""

    scratch: str
    cache: str
    readable: tuple[str, ...]
    confined: bool
    arch: str
    extensions: str | None = None
    """The cache of `load_inline` builds, where the code may make one. It can only be read."""
    gpu: bool = True
    counters: bool = False
    """Keeps the right to read the GPU's counters, for Nsight Compute."""


def isolate(config: SandboxConfig) -> None:
    """Irreversible. Raises `UnavailableError` if the system cannot, unless the user has agreed to do without."""
    memory = machine_memory()
    limit_memory({resource.RLIMIT_DATA: memory // 2, resource.RLIMIT_FSIZE: memory // 2})
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if config.confined:
        try:
            forbid_new_privileges()
            # Chosen first: a user namespace would add capabilities that nobody granted.
            kept = needed_capabilities(config.counters)
            restrict_files(config)
            keep_capabilities(kept)
            refuse_system_calls()
        except OSError as error:
            raise UnavailableError(
                f"This system cannot isolate Python code ({error}), so none was run. It could read and change your "
                "files, and use the network. If you accept that, pass --unconfined."
            ) from error
    os.chdir(config.scratch)


def restrict_files(config: SandboxConfig) -> None:
    readable, writable = allowed_paths(config)
    try:
        rules = [*((path, RUN) for path in readable), *((path, EVERY_RIGHT) for path in writable)]
        restrict_to([(Path("/"), READ_FOLDER), *rules])
    except OSError as landlock:
        try:
            enter_private_root(Path(config.scratch, ".root"), readable, writable)
        except OSError as namespaces:
            raise OSError(f"Landlock: {landlock.strerror}; mount namespaces: {namespaces.strerror}") from namespaces


def allowed_paths(config: SandboxConfig) -> tuple[list[Path], list[Path]]:
    """What can be read and run, and what can also be written."""
    readable = [*map(Path, _SYSTEM), *map(Path, config.readable)]
    for folder in dict.fromkeys(_installed()):
        if not folder.is_absolute() or folder in (Path("/"), Path("/usr")):
            continue
        if any(os.path.lexists(folder / name) for name in (".env", ".git", ".ssh", ".bashrc")):
            # A checkout or a home folder: only its modules.
            modules = [*folder.glob("*.py"), *(marker.parent for marker in folder.glob("*/__init__.py"))]
            readable += [path for module in modules for path in without_secrets(module, ENV_FILES)]
        else:
            readable.append(folder)
    # The project or kopt's state may lie within an installation, as under /usr/local or ~/.local.
    secrets = [home_path().resolve(), *{file for path in config.readable for file in env_files_above(Path(path))}]
    readable = [part for path in readable for part in around(path, secrets)]
    readable += map(Path, filter(None, [config.extensions]))
    devices = device_nodes(Path("/dev")) if config.gpu else [Path("/dev", name) for name in _PLAIN_DEVICES]
    # The CUDA driver names its threads through /proc.
    return readable, [Path(config.scratch), Path(config.cache), Path(f"/proc/{os.getpid()}/task"), *devices]


def device_nodes(folder: Path) -> list[Path]:
    patterns = (*_DEVICES, *(_JETSON_DEVICES if (folder / "nvmap").exists() else ()))
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _installed() -> Iterator[Path]:
    for prefix in (sys.prefix, sys.base_prefix):
        yield from (Path(prefix, part) for part in ("", "lib", "bin", "include", "pyvenv.cfg"))
    yield from map(Path, sys.path)
    for name in ("PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH"):
        yield from map(Path, os.environ.get(name, "").split(os.pathsep))
    for tool in filter(None, map(shutil.which, ("nvcc", os.environ.get("CXX", "c++")))):
        yield Path(tool).resolve().parent.parent
    for package in filter(None, map(importlib.util.find_spec, _EDITABLE_PACKAGES)):
        yield from map(Path, package.submodule_search_locations or ())


def needed_capabilities(counters: bool) -> int:
    """Of those held: root's right to read another user's installation, and under the profiler, to read counters."""
    sets = ctypes.create_string_buffer(24)
    check_status(libc.capget(_header(), sets), _CANNOT_DROP)
    _, low, _, _, high, _ = struct.unpack("6I", sets)
    held, wanted = high << 32 | low, _DAC_READ_SEARCH if os.geteuid() == 0 else 0
    if counters:
        wanted |= _PERFMON if held & _PERFMON and _driver_branch() >= _FIRST_WITH_PERFMON else _PERFMON | _SYS_ADMIN
    return int(held & wanted)


def keep_capabilities(kept: int) -> None:
    """Drops all others for good."""
    high, low = divmod(kept, 1 << 32)
    check_status(libc.capset(_header(), struct.pack("6I", low, low, 0, high, high, 0)), _CANNOT_DROP)
    if kept & _DAC_READ_SEARCH:
        # Without Landlock, two such processes of root's could open each other's memory under /proc.
        libc.prctl(_PR_SET_DUMPABLE, *map(ctypes.c_ulong, (0, 0, 0, 0)))


def _driver_branch() -> int:
    """The kernel module's, since it is what checks the capability. 0 if it does not say."""
    with suppress(OSError):
        if found := re.search(r"\s(\d{3,})\.\d+", _DRIVER_VERSION.read_text()):
            return int(found[1])
    return 0


def _header() -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack("Ii", _VERSION, 0))
