"""The agent's tools that only CUDA has: timing at other shapes, machine code, and probe kernels."""

import asyncio
import re
from collections.abc import Sequence
from pathlib import Path

from kopt_daemon.assembly.listing import list_assembly
from kopt_daemon.assembly.text import listing_text
from kopt_daemon.core.assembly import Listing, ProfiledLaunch
from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.run import Version
from kopt_daemon.core.shape import Shape, format_shape
from kopt_daemon.core.source import Source
from kopt_daemon.core.wording import format_latency
from kopt_daemon.search.agent.tools import AssemblyTool, ProbeTool, TimeTool
from kopt_daemon.source.annotations.lines import without_annotations
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.edits.file_access import file_violation
from kopt_daemon.targets.cuda.search.trials import KernelTrials
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.dimensions import given_shapes

_PROBE = "kopt_probe"
_LONGEST_PROBE = 20_000
_MOST_SHAPES = 8
_MOST_OPCODES = 16
_TELLING = re.compile(r"(?i)ld(?!c|\.param)|st|atom|red|bar|shfl|cp\.|\w*mma")
"""The opcodes that matter however few they are."""
_LISTING_ROWS = 400
_PROBE_ROWS = 120


async def compiled(trials: KernelTrials, version: Version) -> CompiledKernel:
    built = await trials.build(trials.source_of(version))
    if not isinstance(built, CompiledKernel):
        raise InputError(f"That version does not build. {built.reason}")
    return built


async def time_at_shapes(trials: KernelTrials, tool: TimeTool, version: Version) -> str:
    shapes = await _shapes(trials.original, tool.shapes)
    before = await trials.executor.bench(trials.original, shapes)
    after = await trials.executor.bench(await compiled(trials, version), shapes) if version.number else before
    return "\n".join(
        f"{format_shape(new.shape)}: {format_latency(new.median_us)}, and the original "
        f"{format_latency(old.median_us)} ({old.median_us / new.median_us:.2f}x)"
        for old, new in zip(before, after, strict=True)
    )


async def show_assembly(trials: KernelTrials, tool: AssemblyTool, version: Version) -> str:
    build, diagnosis = (await compiled(trials, version)).builds[0], version.diagnosis
    listing = await list_assembly(build.program, build.binary, "ptx" if tool.ptx else "sass")
    if diagnosis and diagnosis.stalls:
        profiled = ProfiledLaunch(device=trials.executor.facts.name, shape=diagnosis.shape)
        listing = listing.with_stalls(diagnosis.stalls, profiled)
    text, rest = _page(listing, tool.start, _LISTING_ROWS)
    return text + (f"\n[{rest:,} more rows: start={tool.start + _LISTING_ROWS} shows the next.]" if rest else "")


async def run_probe(trials: KernelTrials, tool: ProbeTool, _version: Version) -> str:
    """A probe may include what a candidate may, and sets no annotation. Its host code is only read."""
    executor, project, path = trials.executor, trials.project, str(Path(trials.source.path).with_name(f"{_PROBE}.cu"))
    if len(tool.code) > _LONGEST_PROBE:
        raise InputError(f"A probe has at most {_LONGEST_PROBE:,} characters.")
    source = Source(path=path, text=without_annotations(tool.code))
    if violation := await asyncio.to_thread(file_violation, Source(path=path, text=""), source, project):
        raise InputError(violation)
    kernels = await asyncio.to_thread(find_kernels, source, project)
    if [kernel.name for kernel in kernels] != [_PROBE]:
        raise InputError(f"A probe has exactly one kernel, named `{_PROBE}`, and a function that launches it.")
    probe = await executor.prepare(source, kernels[0], project)
    if not probe.builds:
        raise InputError(probe.failure.message if probe.failure else f"It cannot be launched: {probe.reason}")
    text, rest = _page(await list_assembly(probe.builds[0].program, probe.builds[0].binary), 0, _PROBE_ROWS)
    return f"{await _time_probe(trials, probe, tool.shapes)}\n{text}" + f"\n[{rest:,} more rows.]" * bool(rest)


async def _time_probe(trials: KernelTrials, probe: CompiledKernel, typed: str) -> str:
    if not trials.executor.facts.is_gpu:
        return "It compiles. No GPU is attached, so it cannot be timed."
    if typed.strip():
        shapes = await _shapes(probe, typed)
    else:
        shapes = [each.shape for each in await trials.executor.choose_shapes(probe)]
    timings = await trials.executor.bench(probe, shapes)
    times = (f"{format_latency(each.median_us)} at {format_shape(each.shape)}" for each in timings)
    return f"It takes {'; '.join(times)}."


async def _shapes(prepared: CompiledKernel, typed: str) -> Sequence[Shape]:
    shapes = [each.shape for each in given_shapes(prepared.builds[0].plan, typed)]
    if len(shapes) > _MOST_SHAPES:
        raise InputError(f"Give at most {_MOST_SHAPES} shapes.")
    for shape in shapes:
        await asyncio.to_thread(bind, prepared.builds[0], shape)
    return shapes


def _page(listing: Listing, start: int, length: int) -> tuple[str, int]:
    """With the number of rows that are left."""
    rows = listing_text(listing).splitlines()
    if start >= len(rows):
        raise InputError(f"The listing has {len(rows):,} rows.")
    page = rows[start : start + length]
    if not start:
        counts = {opcode: f"{count} {opcode}" for opcode, count in listing.opcodes.most_common()}
        telling = [counts.pop(opcode) for opcode in list(counts) if _TELLING.match(opcode)]
        page[1:1] = [
            f"// Memory, barriers and tensor cores: {', '.join(telling) or 'none'}",
            f"// The most frequent others: {', '.join(list(counts.values())[:_MOST_OPCODES])}",
        ]
    return "\n".join(page), max(len(rows) - start - length, 0)
