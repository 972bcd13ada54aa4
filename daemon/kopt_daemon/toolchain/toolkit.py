"""Where the CUDA toolkit's headers are: in NVIDIA's wheels, or in an installed toolkit."""

import os
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def include_folders() -> tuple[Path, ...]:
    """The fullest set of headers first, since headers from two installs should mix as little as they can."""
    folders = dict.fromkeys((root / "include").resolve() for root in _roots())
    # A folder shared with the C library would give NVRTC the host's headers.
    found = [folder for folder in folders if any(folder.glob("cu*.h")) and not (folder / "stdio.h").exists()]
    found.sort(key=lambda folder: not all((folder / part).exists() for part in ("cuda_fp16.h", "crt", "cccl")))
    return tuple(each for folder in found for each in (folder, folder / "cccl") if each.is_dir())


def has_driver() -> bool:
    return any(Path(file).exists() for file in ("/dev/nvidiactl", "/dev/dxg"))


def _roots() -> list[Path]:
    wheels = find_spec("nvidia")
    roots = [Path(folder, "cu13") for folder in (wheels.submodule_search_locations or ())] if wheels else []
    roots += [Path(value) for name in ("CUDA_HOME", "CUDA_PATH") if (value := os.environ.get(name))]
    roots += [Path(nvcc).resolve().parents[1]] if (nvcc := shutil.which("nvcc")) else []
    roots += [Path("/usr/local/cuda"), Path("/opt/cuda")]
    # conda keeps the headers under `targets`.
    return list(dict.fromkeys(each.resolve() for root in roots for each in (root, *sorted(root.glob("targets/*")))))
