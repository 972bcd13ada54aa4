"""An editor whose user asks for one search after another, and which restarts its language server as editors do."""

import asyncio
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.editor import CAPABILITIES, Client, Json
from benchmarks.searches import new_variant, propose

_OPTIONS = {"device": "cpu", "measure": "off"}


class SearchingEditor:
    def __init__(self, folder: Path, on_trial: Callable[[], None]) -> None:
        self._folder, self._on_trial = folder, on_trial
        self.texts: dict[Path, str] = {}
        """Each search has a file of its own."""
        self.shown: dict[str, int] = {}
        """How many trials the user was told of, by file."""
        self.searching: str | None = None
        """The file, from its first trial to the end of its search."""
        self.server: asyncio.subprocess.Process | None = None

    async def work(self, over: asyncio.Event) -> None:
        pipe = asyncio.subprocess.PIPE
        while not over.is_set():
            self.server = server = await asyncio.create_subprocess_exec(
                sys.executable, "-m", "kopt_lsp.main", stdin=pipe, stdout=pipe
            )
            assert server.stdout and server.stdin
            client = Client(server.stdout, server.stdin)
            tasks = [asyncio.create_task(each) for each in (client.listen(), self._searches(client), over.wait())]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                if tasks[1].done():
                    tasks[1].result()
            finally:
                self.searching = None
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
                server.stdin.close()
                await server.wait()

    async def _searches(self, client: Client) -> None:
        replies = self._folder / "replies"
        replies.mkdir(exist_ok=True)
        options = _OPTIONS | {"llm": f"replay:{replies}"}
        await client.request("initialize", capabilities=CAPABILITIES, initializationOptions=options)
        while True:
            for number in (1, 2, 3):
                (replies / f"offset.r1.p{number}.reply.md").write_text(await propose("", ""))
            file = self._folder / f"edited{len(self.texts)}.cu"
            self.texts[file], document = new_variant(), {"uri": file.as_uri()}
            client.open(file, self.texts[file])
            while not (command := await _optimize_command(client, document)):
                await asyncio.sleep(0.05)
            ended = client.expect(partial(self._follow, str(file)))
            await client.request("workspace/executeCommand", command=command["command"], arguments=command["arguments"])
            await ended
            self.searching = None
            client.send(method="textDocument/didClose", params={"textDocument": document})

    def _follow(self, file: str, message: Json) -> bool:
        """True at the search's end."""
        progress = message["params"]["value"] if message.get("method") == "$/progress" else {}
        if (tally := re.search(r"(\d+) tried", progress.get("message", ""))) and int(tally[1]) != self.shown.get(file):
            self.shown[file], self.searching = int(tally[1]), file
            self._on_trial()
        return progress.get("kind") == "end"


async def _optimize_command(client: Client, document: Json) -> Json | None:
    lenses = (await client.request("textDocument/codeLens", textDocument=document))["result"]
    return next((lens["command"] for lens in lenses if lens["command"]["title"] == "Optimize"), None)
