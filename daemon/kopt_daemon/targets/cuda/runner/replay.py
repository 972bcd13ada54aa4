"""Runs launches once each, for ncu and compute-sanitizer to watch. As a program, it takes the file of a job."""

import os
import pickle
import sys
from pathlib import Path

from cuda.bindings import driver

from kopt_daemon.core.launch import Steps
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.buffer_contents import read_piece
from kopt_daemon.devices.cuda.backend import CudaBackend
from kopt_daemon.targets.cuda.runner.buffers import CaseBuffers, Loaded, RegionPool
from kopt_daemon.targets.cuda.runner.probes import Probes


def replay(job: Path) -> None:
    device, runs = pickle.loads(job.read_bytes())
    gpu = CudaBackend(device, guarded=False)
    probes = Probes(gpu, gpu.support, gpu.facts.multiprocessors)
    for binary, cases in runs:
        kernel = Loaded(gpu.load(binary), next(iter(binary.symbols)))
        for case in cases:
            for piece in probes.given.lacking(case):
                probes.given.hold(piece, read_piece(piece))
            # A fresh allocation that starts with its buffer also ends with it.
            pool = RegionPool(gpu)
            buffers = CaseBuffers(gpu, probes, pool, case.model_copy(update={"guard": "start"}))
            buffers.fill()
            buffers.prepare(kernel, geometry := case.launch.geometry)
            if isinstance(geometry, Steps):  # The profiler sees only the last.
                buffers.launch(kernel, geometry.model_copy(update={"steps": geometry.steps[:-1]}))
                geometry = geometry.model_copy(update={"steps": geometry.steps[-1:]})
            gpu.synchronize()
            driver.cuProfilerStart()
            buffers.launch(kernel, geometry)
            gpu.synchronize()
            driver.cuProfilerStop()
            pool.release()


if __name__ == "__main__":
    try:
        replay(Path(sys.argv[1]))
    except (KernelFaultError, MemoryError) as fault:
        print(fault, flush=True)
        sys.exit(os.EX_SOFTWARE)
