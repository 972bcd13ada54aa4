"""Completion and help for `// kopt:` lines."""

import re
import tomllib
from functools import cache
from importlib.resources import files

from lsprotocol import types

from kopt_daemon.model.source import Kernel
from kopt_lsp.server import KoptServer
from kopt_lsp.snapshot import Snapshot

ANNOTATION = re.compile(r"\s*//+\s*kopt:(?P<body>.*)")
SNIPPET_FIELD = re.compile(r"\$\{\d:([^}]*)\}")


@cache
def _keywords() -> dict[str, dict[str, str]]:
    return tomllib.loads(files(__package__).joinpath("annotations.toml").read_text(encoding="utf-8"))


def register(server: KoptServer) -> None:
    @server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=[":", " "]))
    def completion(params: types.CompletionParams) -> list[types.CompletionItem]:
        document = server.documents.get(params.text_document.uri)
        snippets = bool(server.capability("text_document.completion.completion_item.snippet_support"))
        return completions(document.snapshot, params.position, snippets=snippets) if document else []


def describe_annotation(line: str) -> list[str]:
    match = ANNOTATION.match(line)
    keyword = next(iter(match["body"].split()), "") if match else ""
    return [_help(keyword)] if keyword in _keywords() else []


def completions(snapshot: Snapshot, position: types.Position, *, snippets: bool) -> list[types.CompletionItem]:
    match = ANNOTATION.match(snapshot.index.before(position))
    if match is None:
        return []
    body = match["body"]
    if re.fullmatch(r"\s*\w*", body):
        return [_keyword_item(keyword, "" if body else " ", snippets) for keyword in _keywords()]
    offset = snapshot.index.offset(position)
    kernel = next((site.kernel for site in snapshot.sites.values() if site.kernel.span.end > offset), None)
    return _name_items(kernel, body.split()[0]) if kernel else []


def _help(keyword: str) -> str:
    entry = _keywords()[keyword]
    return f"**kopt: {keyword}** · {entry['help']}\n\n```cpp\n// kopt: {keyword} {entry['example']}\n```"


def _keyword_item(keyword: str, lead: str, snippets: bool) -> types.CompletionItem:
    entry = _keywords()[keyword]
    return types.CompletionItem(
        keyword,
        kind=types.CompletionItemKind.Keyword,
        detail=SNIPPET_FIELD.sub(r"\1", entry["snippet"]),
        documentation=entry["help"].replace("`", ""),
        insert_text=f"{lead}{keyword} {entry['snippet'] if snippets else ''}",
        insert_text_format=types.InsertTextFormat.Snippet if snippets else types.InsertTextFormat.PlainText,
    )


def _name_items(kernel: Kernel, keyword: str) -> list[types.CompletionItem]:
    """The names of the kernel below that this annotation can mention."""
    names = {
        "shapes": [(item.name, item.type) for item in kernel.parameters if "*" not in item.type],
        "tune": [(item.name, item.type) for item in kernel.template_parameters],
        "instance": [(kernel.qualified_name, "kernel")],
        **{word: [(item.name, item.type) for item in kernel.parameters] for word in ("arg", "assume", "launch")},
    }
    kind = types.CompletionItemKind.Variable
    return [types.CompletionItem(name, kind=kind, detail=detail) for name, detail in names.get(keyword, []) if name]
