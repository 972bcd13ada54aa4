"""`kopt mcp`: tools for coding agents. Those here run the command of their name, and return its JSON."""

import asyncio
import itertools
import json
import os
from typing import Annotated, Any, TypeAlias

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field
from pydantic_core import to_json

from kopt_daemon.cli.arguments import parse_arguments
from kopt_daemon.cli.command import Session
from kopt_daemon.cli.mcp_agent_tools import AgentTools
from kopt_daemon.cli.requests import kernel_request
from kopt_daemon.cli.screen import SCHEMA_VERSION
from kopt_daemon.core.errors import KoptError
from kopt_daemon.core.events import Event
from kopt_daemon.core.known_keys import bytes_without_keys, without_keys
from kopt_daemon.report.words import describe_event
from kopt_daemon.service.client import DaemonClient

File: TypeAlias = Annotated[str, Field(description="The absolute path of a CUDA source file")]
KernelName: TypeAlias = Annotated[str | None, Field(description="One kernel's name, if the file has several")]
Shapes: TypeAlias = Annotated[
    str | None, Field(description="Such as 'M=1024,N=512;M=4096,N=4096'; kopt picks one if unset")
]
DeviceName: TypeAlias = Annotated[str | None, Field(description="auto, a GPU's number, or cpu (verifies, never times)")]
Result: TypeAlias = dict[str, Any]


async def serve(session: Session) -> None:
    instructions = "Times, diagnoses and verifies CUDA kernels, with no harness. To make one faster, call kernel_open."
    server = MCPServer("kopt", instructions=instructions, log_level="WARNING")
    agent_tools = AgentTools(session.client)
    tools = _Tools(session.client, agent_tools)
    for tool in (tools.check, tools.bench, tools.profile, tools.compare, tools.history):
        server.add_tool(tool, annotations=ToolAnnotations(read_only_hint=True))
    server.add_tool(tools.optimize)
    server.add_tool(tools.kernel_open, structured_output=False)
    agent_tools.add_to(server)
    await server.run_stdio_async()


class _Tools:
    def __init__(self, client: DaemonClient, agent_tools: AgentTools) -> None:
        self._client, self._agent_tools = client, agent_tools

    async def check(self, context: Context, file: File, kernel: KernelName = None, arch: str | None = None) -> Result:
        """Compile each kernel and list its registers, its launch and predicted performance problems. Needs no GPU."""
        return await self._run(context, "check", [file], kernel=kernel, arch=arch)

    async def bench(
        self, context: Context, file: File, kernel: KernelName = None, shapes: Shapes = None, device: DeviceName = None
    ) -> Result:
        """Measure each kernel's median latency in microseconds on the GPU."""
        return await self._run(context, "bench", [file], kernel=kernel, shapes=shapes, device=device)

    async def profile(
        self, context: Context, file: File, kernel: KernelName = None, shapes: Shapes = None, device: DeviceName = None
    ) -> Result:
        """Name each kernel's bottleneck and the lines that cause it, from Nsight Compute."""
        return await self._run(context, "profile", [file], kernel=kernel, shapes=shapes, device=device)

    async def compare(
        self,
        context: Context,
        original: File,
        candidate: File,
        kernel: KernelName = None,
        shapes: Shapes = None,
        device: DeviceName = None,
    ) -> Result:
        """Verify an edited copy of a file against the original, then time both.

        The verdict is faster, same, slower, correct (verified but not timed), unverified (changed code never ran),
        wrong or invalid, with a reason.
        The original may also be a KernelBench problem.py, a GPU MODE task's folder, or file.py:function.
        """
        return await self._run(context, "compare", [original, candidate], kernel=kernel, shapes=shapes, device=device)

    async def optimize(
        self,
        context: Context,
        file: File,
        kernel: KernelName = None,
        shapes: Shapes = None,
        device: DeviceName = None,
        llm: Annotated[
            str | None, Field(description="none for the built-in tuner; default: the user's setting")
        ] = None,
        max_seconds: float | None = None,
        hint: Annotated[str | None, Field(description="Instructions for kopt's model")] = None,
    ) -> Result:
        """Search for a faster, verified version of one kernel. Returns a unified diff as `patch`; writes no source."""
        chosen = os.environ.get("LLM_PROVIDER", "").strip()
        if llm and chosen and llm.lower() not in ("none", chosen.lower()) and not llm.startswith("replay:"):
            raise ToolError(f"The user's settings say `{chosen}`, so no other model gets the code. Leave `llm` out.")
        flags = {"kernel": kernel, "shapes": shapes, "device": device, "llm": llm, "max_seconds": max_seconds}
        return await self._run(context, "optimize", [file], output="-", hint=hint, **flags)

    async def kernel_open(
        self, context: Context, file: File, kernel: KernelName = None, shapes: Shapes = None, device: DeviceName = None
    ) -> str:
        """Start making one kernel faster yourself, with the other kernel_* tools. They verify, time and profile your
        edits, and change no file. Returns a run's id, the rules, the code and its bottleneck.

        The file may also be a KernelBench problem.py, a GPU MODE task's folder, or file.py:function.
        """
        flags = {"kernel": kernel, "shapes": shapes, "device": device, "llm": "none", "output": "-"}
        run = await self._run(context, "optimize", [file], True, **flags)
        return await self._agent_tools.adopt(run["run_id"])

    async def history(self, context: Context, file: File, kernel: KernelName = None) -> Result:
        """List the measured latency of each version of a file's kernels, oldest first."""
        return await self._run(context, "history", [file], kernel=kernel)

    async def _run(
        self, context: Context, command: str, paths: list[str], by_client: bool = False, /, **flags: object
    ) -> Result:
        given = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value is not None]
        events: asyncio.Queue[Event] = asyncio.Queue()
        relay = asyncio.create_task(_relay(events, context))
        try:
            options = parse_arguments([command, *given, "--", *paths], may_run_programs=False)
            options.by_client = by_client
            answer = await Session(options, self._client, events.put_nowait, kernel_request(options)[1]).run()
        except KoptError as error:
            raise ToolError(without_keys(str(error))) from None
        finally:
            relay.cancel()
        # The caller is a model too.
        data = bytes_without_keys(to_json(answer.data if answer else {}, inf_nan_mode="null"))
        return {"schema": SCHEMA_VERSION, **json.loads(data)}


async def _relay(events: asyncio.Queue[Event], context: Context) -> None:
    for step in itertools.count(1):
        await context.report_progress(step, message=without_keys(describe_event(await events.get())))
