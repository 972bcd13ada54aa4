"""Where kopt departs from pygls: the rules of a session's start and end, and long answers that are kept encoded."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lsprotocol import types
from pygls.protocol import LanguageServerProtocol, default_converter

_CONVERTER = default_converter()  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class EncodedList:
    pieces: Sequence[bytes]
    """Each from `encode_items`, of at least one item."""


def encode_items(items: Sequence[object]) -> bytes:
    return json.dumps(_CONVERTER.unstructure(items), separators=(",", ":")).encode()[1:-1]


class Wire(LanguageServerProtocol):
    _initialized = False

    def handle_message(self, message: Any) -> None:
        """Before `initialize` and after `shutdown`, a request gets the error that the protocol names for that."""
        method, is_request = getattr(message, "method", None), hasattr(message, "id")
        starts = method == types.INITIALIZE and not self._initialized
        if (
            starts
            or method in (None, types.EXIT)
            or (self._initialized and not self._shutdown and method != types.INITIALIZE)
        ):
            self._initialized |= starts
            super().handle_message(message)
        elif is_request:
            code = types.ErrorCodes.InvalidRequest if self._initialized else types.ErrorCodes.ServerNotInitialized
            self._send_response(message.id, None, types.ResponseError(code.value, f"{method} is out of turn."))

    def _send_data(self, data: Any) -> None:
        result = getattr(data, "result", None)
        if not isinstance(result, EncodedList) or self.writer is None:
            super()._send_data(data)
            return
        body = b'{"jsonrpc":"2.0","id":%s,"result":[%s]}' % (json.dumps(data.id).encode(), b",".join(result.pieces))
        self.writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
