"""Where the CUDA toolkit's headers are: in NVIDIA's wheels, or in an installed toolkit."""

import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def include_folders() -> tuple[Path, ...]:
    """The fullest set of headers first, since headers from two installs should mix as little as they can."""
    found = [folder for root in _roots() if (folder := root / "include").is_dir()]
    found.sort(key=lambda folder: not all((folder / part).exists() for part in ("cuda_fp16.h", "crt", "cccl")))
    return tuple(each for folder in found for each in (folder, folder / "cccl") if each.is_dir())


def has_driver() -> bool:
    return any(Path(file).exists() for file in ("/dev/nvidiactl", "/dev/dxg"))


def _roots() -> list[Path]:
    wheels = find_spec("nvidia")
    roots = [Path(folder, "cu13") for folder in (wheels.submodule_search_locations or ())] if wheels else []
    roots += [Path(value) for name in ("CUDA_HOME", "CUDA_PATH") if (value := os.environ.get(name))]
    return list(dict.fromkeys(root.resolve() for root in [*roots, Path("/usr/local/cuda")]))
