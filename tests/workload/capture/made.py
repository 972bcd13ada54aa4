"""Makes the capture that a launch would leave, from NumPy arrays, and judges edits under it."""

import time
from itertools import count

import numpy as np

from benchmarks.harness import judge
from kopt_daemon.core.home import state_folder
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.core.outcome import GateOptions
from kopt_daemon.core.source import Project
from kopt_daemon.source.declarations.kernels import select_kernels
from kopt_daemon.source.text.files import read_source
from kopt_daemon.workload.capture.store import (
    Capture,
    CapturedArgument,
    CapturedBuffer,
    CapturedKernel,
    CapturedLaunch,
    CapturedVariable,
    store_capture,
)

_POOL = 0x7F00_0000_0000
_drafts = count()


def capture(folder, symbol, grid, block, arguments, pool=0, variables=None, saved=None, command=("./app",), **fields):
    """An array becomes a buffer. With `pool`, all lie in one allocation of that size, 512 bytes apart or more.

    A pair of an earlier array and a number of bytes is a pointer into that array, and a list is a struct.
    `others` holds more launches, each as its grid, block, arguments and fields.
    """
    draft = state_folder("drafts", str(next(_drafts)))
    launches = [(grid, block, arguments, fields), *fields.pop("others", ())]
    launch, *others = (_launch(draft, number, *each, pool, variables, saved) for number, each in enumerate(launches))
    kernels = [CapturedKernel(symbol=symbol, launch=launch, others=others)]
    made = Capture(command=command, folder=str(folder), projects=[str(folder)], started=time.time(), kernels=kernels)
    return store_capture(made, draft)


def _launch(draft, number, grid, block, arguments, fields, pool, variables, saved):
    buffers, addresses, end = [], {}, _POOL

    def encoded(value):
        nonlocal end
        if isinstance(value, list):
            return b"".join(map(encoded, value))
        if isinstance(value, tuple):
            array, offset = value
            start = addresses[id(array)]
            if offset < array.nbytes:
                buffers.append(CapturedBuffer(address=start + offset, base=start, reach=array.nbytes - offset))
            return (start + offset).to_bytes(8, "little")
        if not isinstance(value, np.ndarray):
            return bytes(8) if value is None else np.asarray(value, {int: "i4", float: "f4"}.get(type(value))).tobytes()
        if id(value) not in addresses:
            addresses[id(value)], file = end, f"{100 * number + len(buffers)}.bin"
            reach = _POOL + pool - end if pool else value.nbytes
            size = (draft / file).write_bytes(value.tobytes().ljust(reach, b"\x7f")[:saved])
            base = _POOL if pool else end
            buffers.append(CapturedBuffer(address=end, base=base, reach=reach, file=file if size else None, saved=size))
            end += -(-value.nbytes // 512) * 512
        return addresses[id(value)].to_bytes(8, "little")

    def variable(name, value):
        size = (draft / f"{name}.bin").write_bytes(value.tobytes())
        return CapturedVariable(symbol=name, size=size, file=f"{name}.bin", saved=size)

    return CapturedLaunch(
        geometry=LaunchConfig(grid=(grid, 1, 1), block=(block, 1, 1), shared_bytes=fields.pop("shared_bytes", 0)),
        arguments=[CapturedArgument(hex=encoded(each).hex()) for each in arguments],
        buffers=buffers,
        variables=[variable(*each) for each in (variables or {}).items()],
        **fields,
    )


async def prepare(executor, path, name=None):
    source = read_source(path)
    return await executor.prepare(source, select_kernels(source, name)[0], Project())


async def compare(executor, prepared, *edits):
    assert prepared.builds, prepared.reason
    text = prepared.source.text
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    return await judge(executor, prepared, text, GateOptions(sanitizer=False))
