"""Fills the prompt templates."""

from functools import cache
from pathlib import Path

import jinja2


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    return jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def render(name: str, /, **values: object) -> str:
    return _templates().get_template(f"{name}.md.j2").render(values).strip() + "\n"
