"""Lets a long answer be encoded piece by piece and kept, where pygls would encode all of it for each request."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pygls.protocol import LanguageServerProtocol, default_converter

_CONVERTER = default_converter()  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class EncodedList:
    pieces: Sequence[bytes]
    """Each from `encode_items`, of at least one item."""


def encode_items(items: Sequence[object]) -> bytes:
    return json.dumps(_CONVERTER.unstructure(items), separators=(",", ":")).encode()[1:-1]


class Wire(LanguageServerProtocol):
    def _send_data(self, data: Any) -> None:
        result = getattr(data, "result", None)
        if not isinstance(result, EncodedList) or self.writer is None:
            super()._send_data(data)
            return
        body = b'{"jsonrpc":"2.0","id":%s,"result":[%s]}' % (json.dumps(data.id).encode(), b",".join(result.pieces))
        self.writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
