"""One policy for both SDKs' failures. Their own retries are off, because they repeat an exhausted quota."""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from kopt_daemon.llm.base import Reply
from kopt_daemon.model.errors import UnavailableError

ATTEMPTS = 4
LONGEST_WAIT_S = 120.0
REPLY_TIMEOUT_S = 900.0
CONTEXT_FIX = "Give the model a context of 16384 tokens or more; for Ollama, set OLLAMA_CONTEXT_LENGTH=16384."
# Not the bare word "billing": a passing rate limit's message may link to that page.
_OUT_OF_QUOTA = re.compile(r"insufficient_quota|your current quota|billing_|credit[ _]balance|(usage|spend)[ _]limit")


class RequestError(Exception):
    """A failed request, in terms common to every API. `status` is None when no answer arrived."""

    def __init__(self, message: str, status: int | None = None, retry_after: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def out_of_quota(self) -> bool:
        return self.status == 402 or bool(_OUT_OF_QUOTA.search(str(self).lower()))

    @property
    def passing(self) -> bool:
        # A stream that reports an overload halfway has already been answered with 200.
        return not self.out_of_quota and (self.status in (None, 200, 408, 409, 429) or (self.status or 0) >= 500)


async def with_retries(send: Callable[[], Awaitable[Reply]], prefix: str, key: str) -> Reply:
    """Sends until a reply arrives or waiting cannot help. `prefix` starts the names of the provider's settings."""
    attempt = 1
    while True:
        try:
            return await send()
        except RequestError as error:
            wait = _wait_seconds(error.retry_after, attempt)
            if not error.passing or attempt == ATTEMPTS or wait > LONGEST_WAIT_S:
                # Servers echo a key that they refuse, and this message is stored with the run.
                cause = " ".join(str(error).replace(key, "[key]").split())[:400]
                raise UnavailableError(f"The model did not answer: {cause} {_fix(error, prefix)}") from None
        await asyncio.sleep(wait)
        attempt += 1


def _wait_seconds(retry_after: str | None, attempt: int) -> float:
    backoff = 0.25 * 2.0**attempt
    if retry_after is None:
        return backoff
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds()
        except (TypeError, ValueError):
            return backoff
    return max(seconds, 0.0) if math.isfinite(seconds) else backoff


def _fix(error: RequestError, prefix: str) -> str:
    if error.out_of_quota:
        return "The account's quota is spent: raise it, then resume the run."
    if error.status in (401, 403):
        return f"Check {prefix}_API_KEY."
    if error.status in (400, 413) and "context" in str(error):
        return CONTEXT_FIX
    if error.status is None:
        return f"Check {prefix}_BASE_URL, and that the server is running."
    if error.passing:
        return "The server is busy: resume the run later."
    return f"Check {prefix}_MODEL and {prefix}_BASE_URL."
