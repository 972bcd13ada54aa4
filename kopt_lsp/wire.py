"""Where kopt departs from pygls: the rules of a session's start and end, and long answers that are kept encoded."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.protocol import LanguageServerProtocol, default_converter

converter = cache(default_converter)


@dataclass(frozen=True)
class EncodedList:
    pieces: Sequence[bytes]
    """Each from `encode_items`, of at least one item."""


def encode_items(items: Sequence[object]) -> bytes:
    return json.dumps(converter().unstructure(items), separators=(",", ":")).encode()[1:-1]


class Wire(LanguageServerProtocol):
    _initialized = False

    def structure_message(self, data: dict[str, Any]) -> Any:
        """Parameters may be left out, and a request with bad ones is still owed an answer."""
        if "jsonrpc" not in data or "method" not in data:
            return super().structure_message(data)
        try:
            return super().structure_message({"params": None} | data)
        except JsonRpcException:
            if "id" in data:
                fault = f"The parameters of {data['method']} are not as the protocol has them."
                self._send_response(data["id"], None, types.ResponseError(types.ErrorCodes.InvalidParams.value, fault))
            return None

    def handle_message(self, message: Any) -> None:
        """Before `initialize` and after `shutdown`, a request gets the error that the protocol names for that."""
        if message is None:
            return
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
