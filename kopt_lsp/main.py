"""`kopt-lsp`: the language server, on stdio."""

import argparse
import gc
import logging
import os
import sys

from kopt_lsp.features import (
    actions,
    annotations,
    diagnostics,
    history,
    hovers,
    inlay_hints,
    lenses,
    measuring,
    offers,
    optimizing,
    panel,
    sync,
)
from kopt_lsp.server import KoptServer, installed_version

FEATURES = (
    sync,
    diagnostics,
    lenses,
    inlay_hints,
    hovers,
    annotations,
    actions,
    measuring,
    history,
    optimizing,
    offers,
    panel,
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="kopt-lsp", description="The kopt language server. An editor starts it.")
    parser.add_argument("--version", action="version", version=f"kopt-lsp {installed_version()}")
    parser.add_argument("--stdio", action="store_true", help="accepted because some clients pass it")
    parser.parse_args()
    logging.basicConfig(level=logging.WARNING, stream=sys.stderr)
    # The protocol gets a copy of stdout, so that nothing a library prints can corrupt a message.
    wire = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    server = KoptServer()
    for feature in FEATURES:
        feature.register(server)
    # A full collection would otherwise walk every imported module, for tens of milliseconds, in the middle of a hover.
    gc.freeze()
    server.start_io(sys.stdin.buffer, wire)


if __name__ == "__main__":
    main()
