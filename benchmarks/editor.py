"""How fast the editor feels: `python benchmarks/editor.py [--cold] [--json]`.

Drives the real server and daemon over stdio. Every time is wall-clock, from writing a message to parsing its answer.
"""

import argparse
import asyncio
import gc
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from kopt_daemon.core.assembly import Language
from kopt_daemon.core.source import Source
from kopt_daemon.service.client import stop_daemons
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_lsp.features.disassembly import ListingAddress

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.cu"))
KERNELS = 300
SAMPLES = 150
CAPABILITIES = {"window": {"workDoneProgress": True, "showMessage": {}}}
CONTENT = "workspace/textDocumentContent"
Json = dict[str, Any]


class Client:
    """As little as speaks LSP, so that the times are the server's."""

    def __init__(self, output: asyncio.StreamReader, feed: asyncio.StreamWriter) -> None:
        self._output, self._feed = output, feed
        self._ids = itertools.count(1)
        self.outdated: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._waiting: list[tuple[Callable[[Json], bool], asyncio.Future[Json]]] = []

    def send(self, **message: Any) -> None:
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self._feed.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))

    def expect(self, wanted: Callable[[Json], bool]) -> asyncio.Future[Json]:
        future: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._waiting.append((wanted, future))
        return future

    def request(self, method: str, **params: Any) -> asyncio.Future[Json]:
        number = next(self._ids)
        self.send(id=number, method=method, params=params)
        return self.expect(lambda message: message.get("id") == number and "method" not in message)

    def diagnostics(self, path: Path, wanted: Callable[[list[Json]], bool]) -> asyncio.Future[Json]:
        return self.expect(
            lambda message: (
                message.get("method") == "textDocument/publishDiagnostics"
                and message["params"]["uri"] == path.as_uri()
                and wanted(message["params"]["diagnostics"])
            )
        )

    def open(self, path: Path, text: str) -> None:
        path.write_text(text)
        item = {"uri": path.as_uri(), "languageId": "cuda", "version": 0, "text": text}
        self.send(method="textDocument/didOpen", params={"textDocument": item})

    def change(self, path: Path, text: str) -> None:
        item = {"uri": path.as_uri(), "version": next(self._ids)}
        self.send(method="textDocument/didChange", params={"textDocument": item, "contentChanges": [{"text": text}]})

    async def listen(self) -> None:
        while True:
            header = await self._output.readuntil(b"\r\n\r\n")
            message = json.loads(await self._output.readexactly(int(header.split()[1])))
            if "id" in message and "method" in message:
                self.send(id=message["id"], result=None)
            if message.get("method") == f"{CONTENT}/refresh":
                self.outdated[message["params"]["uri"]].set()
            for wanted, future in self._waiting:
                if not future.done() and wanted(message):
                    future.set_result(message)
            self._waiting = [entry for entry in self._waiting if not entry[1].done()]


@asynccontextmanager
async def server() -> AsyncIterator[Client]:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "kopt_lsp.main", stdin=pipe, stdout=pipe, limit=1 << 22
    )
    assert process.stdout and process.stdin
    client = Client(process.stdout, process.stdin)
    listening = asyncio.create_task(client.listen())
    try:
        await client.request("initialize", capabilities=CAPABILITIES, initializationOptions={"llm": "none"})
        yield client
    finally:
        listening.cancel()
        process.kill()
        await process.wait()


async def milliseconds(answer: Awaitable[Json]) -> float:
    started = time.perf_counter()
    await asyncio.wait_for(answer, 600)
    return 1000 * (time.perf_counter() - started)


def p95(times: list[float]) -> float:
    return statistics.quantiles(times, n=20)[-1]


async def opening_and_typing(client: Client, folder: Path) -> Json:
    opening, typing, erring, mistyping = [], [], [], []
    for example in EXAMPLES:
        path, text = folder / example.name, example.read_text()
        client.open(path, text)
        opening.append(await milliseconds(client.diagnostics(path, bool)))
        # New code each time, so no cache has seen it. Mending an error shows exactly when the new check arrives.
        end = find_kernels(Source(path=str(path), text=text))[0].span.end - 1
        client.change(path, f"{text[:end]}int typed = {text[end:]}")
        erring.append(await milliseconds(client.diagnostics(path, _has_error)))
        client.change(path, f"{text[:end]}int typed = 1;{text[end:]}")
        typing.append(await milliseconds(client.diagnostics(path, lambda found: not _has_error(found))))
        client.change(path, f"{text[:end]}int* typed = 1.5f;{text[end:]}")
        mistyping.append(await milliseconds(client.diagnostics(path, _has_error)))
        client.send(method="textDocument/didClose", params={"textDocument": {"uri": path.as_uri()}})
    return {
        "first diagnostics, median": statistics.median(opening[1:]),
        "predicted findings after a keystroke, median": statistics.median(typing),
        "the error of a half-typed statement, median": statistics.median(erring),
        "a type error, median": statistics.median(mistyping),
    }


async def assembly_after_edits(client: Client, folder: Path) -> Json:
    times: dict[Language, list[float]] = {"sass": [], "ptx": []}
    for number, (language, example) in enumerate(itertools.product(times, EXAMPLES)):
        path, text = folder / example.name, example.read_text()
        kernel = find_kernels(Source(path=str(path), text=text))[0]
        uri = ListingAddress(uri=path.as_uri(), kernel=kernel.name, language=language).as_uri()
        client.open(path, text)
        await asyncio.gather(client.diagnostics(path, bool), client.request(CONTENT, uri=uri))
        # New code each time, so no cache has seen it.
        typed, end, started = f"__nanosleep({number + 1});", kernel.span.end - 1, time.perf_counter()
        client.change(path, text[:end] + typed + text[end:])
        await next_listing(client, uri, typed)
        times[language].append(1000 * (time.perf_counter() - started))
        client.send(method="textDocument/didClose", params={"textDocument": {"uri": path.as_uri()}})
    return {
        f"the assembly follows an edit, {language.upper()}, {name}": statistic(each)
        for language, each in times.items()
        for name, statistic in (("median", statistics.median), ("worst", max))
    }


async def next_listing(client: Client, uri: str, wanted: str) -> Json:
    """Asks each time that the server says the listing is out of date, until it holds the `wanted` text."""
    while True:
        await asyncio.wait_for(client.outdated[uri].wait(), 60)
        client.outdated[uri].clear()
        content: Json = (await client.request(CONTENT, uri=uri))["result"]
        if wanted in content["text"]:
            return content


def _has_error(found: list[Json]) -> bool:
    return any(item["severity"] == 1 or "does not compile" in item["message"] for item in found)


async def hover_and_lens(client: Client, path: Path, text: str, condition: str) -> Json:
    names = find_kernels(Source(path=str(path), text=text))
    document, hovers, lenses = {"uri": path.as_uri()}, [], []
    for kernel in itertools.islice(itertools.cycle(names[::7]), SAMPLES):
        column = kernel.name_span.start - text.rfind("\n", 0, kernel.name_span.start)
        position = {"line": kernel.line - 1, "character": column}
        hover = client.request("textDocument/hover", textDocument=document, position=position)
        hovers.append(await milliseconds(hover))
        lens = client.request("textDocument/codeLens", textDocument=document)
        lenses.append(await milliseconds(lens))
        assert hover.result()["result"] and len(lens.result()["result"]) > KERNELS
        await asyncio.sleep(0.02)
    return {f"hover p95, {condition}": p95(hovers), f"lens p95, {condition}": p95(lenses)}


async def keep_searching(client: Client, path: Path) -> None:
    for number in itertools.count():
        ended = client.expect(lambda message: message.get("params", {}).get("value", {}).get("kind") == "end")
        await client.request(
            "workspace/executeCommand", command="kopt.optimize", arguments=[path.as_uri(), f"k{number}"]
        )
        await ended


async def large_file(client: Client, folder: Path) -> Json:
    path, one = folder / "large.cu", next(each for each in EXAMPLES if each.stem == "transpose").read_text()
    text = "".join(one.replace("transpose", f"k{number}") for number in range(KERNELS))
    client.open(path, text)
    checked = client.diagnostics(path, lambda found: sum("launch" in item["message"] for item in found) >= KERNELS)
    results = {f"first diagnostics, {KERNELS} kernels": await milliseconds(client.diagnostics(path, bool))}
    results |= await hover_and_lens(client, path, text, "while the file is being checked")
    await milliseconds(checked)
    results |= await hover_and_lens(client, path, text, "all checked")
    searching = asyncio.create_task(keep_searching(client, path))
    results |= await hover_and_lens(client, path, text, "during a search")
    searching.cancel()
    return results


async def cold_starts(folder: Path) -> Json:
    """Each example is the first file of a new server and a new daemon."""
    ready, opening = [], []
    for example in EXAMPLES:
        path, started = folder / example.name, time.perf_counter()
        async with server() as client:
            ready.append(1000 * (time.perf_counter() - started))
            client.open(path, example.read_text())
            opening.append(await milliseconds(client.diagnostics(path, bool)))
        await stop_daemons()
    return {
        "the server is ready, median": statistics.median(ready),
        "first diagnostics with a new daemon, median": statistics.median(opening),
        "first diagnostics with a new daemon, worst": max(opening),
    }


async def measure(folder: Path, only_cold: bool) -> Json:
    try:
        cold = await cold_starts(folder)
        if only_cold:
            return cold
        async with server() as client:
            typing = await opening_and_typing(client, folder) | await assembly_after_edits(client, folder)
            return cold | typing | await large_file(client, folder)
    finally:
        await stop_daemons()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--cold", action="store_true", help="measure only the start")
    options = parser.parse_args()
    gc.freeze()  # This client's own pauses are not the server's.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KOPT_HOME"] = f"{folder}/home"
        results = asyncio.run(measure(Path(folder), options.cold))
    lines = (f"{ms:8.1f} ms  {name}" for name, ms in results.items())
    print(json.dumps(results) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
