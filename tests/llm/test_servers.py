"""Both SDKs against an HTTP server on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kopt_daemon.llm import retry
from kopt_daemon.llm.base import Question
from kopt_daemon.llm.providers import open_provider
from kopt_daemon.model.errors import InputError, UnavailableError
from kopt_daemon.model.settings import ModelSettings

KEY = "sk-test-0123456789"
QUESTION = Question(name="k.r1.p1", system="rules", prompt="make it fast")
both = pytest.mark.parametrize("api", ["openai", "anthropic"])


def success(api, text="answer", truncated=False, input_tokens=11):
    if api == "openai":
        choice = {"index": 0, "message": {"content": text}, "finish_reason": "length" if truncated else "stop"}
        usage = {"prompt_tokens": input_tokens, "completion_tokens": 7}
        return 200, {}, json.dumps({"choices": [choice], "usage": usage})
    message = {"id": "m", "role": "assistant", "content": [], "usage": {"input_tokens": 11, "output_tokens": 0}}
    stop = "max_tokens" if truncated else "end_turn"
    events = [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 7}},
        {"type": "message_stop"},
    ]
    stream = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return 200, {"Content-Type": "text/event-stream"}, stream


def failure(status, message, **headers):
    return status, headers, json.dumps({"error": {"message": message}})


@contextmanager
def server(*answers):
    """Gives each answer in turn, and the last one from then on."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"headers": str(self.headers)})
            status, headers, text = answers[min(len(requests), len(answers)) - 1]
            self.send_response(status)
            for name, value in ({"Content-Type": "application/json"} | headers).items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{httpd.server_port}", requests
        finally:
            httpd.shutdown()


async def ask(api, url, key=KEY, question=QUESTION, **settings):
    provider = open_provider(ModelSettings(provider=api, model="m", base_url=url, **settings), key)
    try:
        return await provider.complete(question)
    finally:
        await provider.close()


@both
@pytest.mark.parametrize("truncated", [False, True])
async def test_a_reply_carries_its_text_and_tokens(api, truncated):
    with server(success(api, truncated=truncated)) as (url, requests):
        reply = await ask(api, url)
    assert (reply.text, reply.input_tokens, reply.output_tokens, reply.truncated) == ("answer", 11, 7, truncated)
    assert "temperature" not in requests[0]
    assert requests[0]["max_tokens"] > 0
    assert requests[0]["messages"][-1] == {"role": "user", "content": "make it fast"}


async def test_a_reasoning_model_gets_the_limit_under_the_name_it_takes():
    refusal = failure(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    with server(refusal, success("openai")) as (url, requests):
        await ask("openai", url)
    assert [[name for name in request if "tokens" in name] for request in requests] == [
        ["max_tokens"],
        ["max_completion_tokens"],
    ]


@both
async def test_a_limit_that_is_always_refused_ends_in_one_error(api):
    with server(failure(400, "max_tokens is too large")) as (url, requests), pytest.raises(UnavailableError):
        await ask(api, url)
    assert len({request.get("max_tokens", request.get("max_completion_tokens")) for request in requests}) > 1
    assert len(requests) == 3


@both
@pytest.mark.parametrize(("header", "wait"), [("7", 7), ("Wed, 21 Oct 2015 07:28:00 GMT", 0), ("soon", 0.5)])
async def test_retry_after_is_honoured(api, header, wait, monkeypatch):
    waits = []

    class Clock:
        @staticmethod
        async def sleep(seconds):
            waits.append(seconds)

    monkeypatch.setattr(retry, "asyncio", Clock)
    with server(failure(429, "slow down", Retry_After=header), success(api)) as (url, _):
        assert (await ask(api, url)).text == "answer"
    assert waits == [wait]


@both
@pytest.mark.parametrize(
    ("answer", "fix", "count"),
    [
        (failure(429, "You exceeded your current quota"), "quota is spent", 1),
        (failure(429, "enforced_spend_limit_reached"), "quota is spent", 1),
        (failure(429, "credit_balance_exhausted"), "quota is spent", 1),
        (failure(429, "Rate limit reached. See /account/billing", Retry_After="0"), "busy", retry.ATTEMPTS),
        (failure(401, f"Incorrect API key provided: {KEY}"), "_API_KEY", 1),
        (failure(404, "no such model"), "_MODEL", 1),
        (failure(429, "slow down", Retry_After="86400"), "resume the run later", 1),
        (failure(503, "overloaded", Retry_After="0"), "resume the run later", retry.ATTEMPTS),
    ],
)
async def test_a_failure_names_its_fix_and_never_the_key(api, answer, fix, count):
    with server(answer) as (url, requests), pytest.raises(UnavailableError, match=fix) as raised:
        await ask(api, url)
    assert len(requests) == count
    assert KEY not in str(raised.value)


@both
@pytest.mark.parametrize("answer", [(200, {"Content-Type": "text/html"}, "<html>"), (200, {}, "{}"), (200, {}, "{")])
async def test_an_answer_from_the_wrong_kind_of_server_is_explained(api, answer, monkeypatch):
    monkeypatch.setattr(retry, "ATTEMPTS", 1)
    with server(answer) as (url, _), pytest.raises(UnavailableError, match="_BASE_URL"):
        await ask(api, url)


async def test_a_stream_that_breaks_off_is_asked_for_again():
    status, headers, stream = success("anthropic")
    with server((status, headers, stream.partition("event: message_delta")[0]), success("anthropic")) as (url, sent):
        assert (await ask("anthropic", url)).text == "answer"
    assert len(sent) == 2


async def test_a_silently_truncated_prompt_is_an_error():
    long = QUESTION.model_copy(update={"prompt": "x " * 10_000})
    with server(success("openai", input_tokens=2048)) as (url, _), pytest.raises(UnavailableError, match="context"):
        await ask("openai", url, question=long)


@both
async def test_a_local_server_never_gets_the_daemons_own_key(api, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, KEY)
    with server(success(api)) as (url, requests):
        await ask(api, url, key=None)
    assert KEY not in requests[0]["headers"]


@both
async def test_a_recording_replays(api, tmp_path):
    with server(success(api)) as (url, _):
        await ask(api, url, record=str(tmp_path))
    replay = open_provider(ModelSettings(provider="replay", folder=str(tmp_path)), None)
    assert (await replay.complete(QUESTION.model_copy(update={"prompt": "other timings"}))).text == "answer"
    assert await replay.complete(QUESTION.model_copy(update={"name": "k.r2.p1"})) is None


@pytest.mark.parametrize(
    ("settings", "key", "error", "fix"),
    [
        ({"provider": "openai", "model": "m"}, None, UnavailableError, "OPENAI_API_KEY"),
        ({"provider": "anthropic"}, KEY, InputError, "ANTHROPIC_MODEL"),
        ({"provider": "openai", "model": "m", "base_url": "not a url"}, KEY, InputError, "OPENAI_BASE_URL"),
        ({"provider": "replay"}, None, InputError, "replay:DIR"),
        ({"provider": "replay", "folder": "no-such-folder"}, None, InputError, "holds no replies"),
    ],
)
def test_bad_settings_name_their_fix(settings, key, error, fix):
    with pytest.raises(error, match=fix):
        open_provider(ModelSettings(**settings), key)
