from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

from tests.support import CANDIDATES, KOPT


async def test_an_agent_gets_the_same_gate(kopt):
    file, progress = str(kopt.example("vector_add.cu")), []

    async def on_progress(_done, _total, message):
        progress.append(message)

    server = StdioServerParameters(command=KOPT, args=["mcp"], env=kopt.environment, cwd=kopt.folder)
    async with Client(stdio_client(server)) as client:

        async def call(tool, **arguments):
            return await client.call_tool(tool, arguments, progress_callback=on_progress)

        tools = {tool.name for tool in (await client.list_tools()).tools}
        assert tools == {"check", "bench", "profile", "compare", "optimize", "history"}
        assert (await call("check", file=file)).structured_content["kernels"][0]["name"] == "vector_add"
        wrong = await call("compare", original=file, candidate=str(CANDIDATES / "vector_add.no_tail.cu"), device="cpu")
        assert wrong.structured_content["verdict"] == "wrong"
        assert "Verifying vector_add" in progress
        assert (await call("optimize", file=file, device="cpu", llm="none")).structured_content["status"] == "done"
        assert (await call("history", file=file)).structured_content["measurements"] == []
        for tool, path, cause in (("bench", file, "measures no latency"), ("profile", "--help", "No such file")):
            failed = await call(tool, file=path, device="cpu")
            assert failed.is_error
            assert cause in failed.content[0].text
