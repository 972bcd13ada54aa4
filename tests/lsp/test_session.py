"""A session's start and end, byte for byte against the real server."""

import json
import subprocess
import sys

import pytest
from lsprotocol.types import ErrorCodes

from tests.lsp.editor import environment

DOCUMENT = {"textDocument": {"uri": "file:///a.cu"}}


class RawClient:
    def __init__(self, process):
        self.process = process

    def send(self, method, number=None, **params):
        message = {"jsonrpc": "2.0", "method": method} | ({"id": number} if number else {})
        body = json.dumps(message | ({"params": params} if params else {})).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def error_of(self, method, **params):
        self.send(method, 1, **params)
        length = int(self.process.stdout.readline().split()[1])
        while self.process.stdout.readline().strip():
            pass
        error = json.loads(self.process.stdout.read(length)).get("error")
        return error and ErrorCodes(error["code"])

    def exit_status(self):
        self.send("exit")
        return self.process.wait()


@pytest.fixture
def client(home):
    command = [sys.executable, "-m", "kopt_lsp.main"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment(home)) as process:
        yield RawClient(process)


def test_a_request_out_of_turn_gets_the_protocols_error(client):
    assert client.error_of("textDocument/codeLens", **DOCUMENT) == ErrorCodes.ServerNotInitialized
    assert client.error_of("initialize", capabilities={}) is None
    assert client.error_of("initialize", capabilities={}) == ErrorCodes.InvalidRequest
    assert client.error_of("$/unknown") == ErrorCodes.MethodNotFound
    assert client.error_of("textDocument/hover", **DOCUMENT) == ErrorCodes.InvalidParams
    assert client.error_of("shutdown") is None
    assert client.error_of("textDocument/codeLens", **DOCUMENT) == ErrorCodes.InvalidRequest
    assert client.exit_status() == 0


def test_an_exit_with_no_shutdown_has_status_1(client):
    assert client.error_of("initialize", capabilities={}) is None
    assert client.exit_status() == 1


def test_a_newer_clients_enumeration_values_are_passed_over(client):
    declared = {"documentSymbol": {"symbolKind": {"valueSet": [1, 99]}}, "hover": {"contentFormat": ["asciidoc"]}}
    assert client.error_of("initialize", capabilities={"textDocument": declared}, trace="compact") is None
    place = {"line": 0, "character": 0}
    asked = {"range": {"start": place, "end": place}, "context": {"diagnostics": [], "triggerKind": 9}}
    assert client.error_of("textDocument/codeAction", **DOCUMENT, **asked) is None
