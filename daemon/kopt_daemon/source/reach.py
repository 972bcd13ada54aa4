"""Whether kopt can reach every launch of a kernel, and what an expression in its parameters means at each."""

import re

from kopt_daemon.model.source import Kernel, Source
from kopt_daemon.source.fragments import identifiers, replace_names, wrapped
from kopt_daemon.source.heads import Kind
from kopt_daemon.source.launch_sites import LaunchSite, find_launch_sites
from kopt_daemon.source.preprocess import File, mask_literals
from kopt_daemon.source.tokens import line_of, tokens
from kopt_daemon.source.unit import recent_unit
from kopt_daemon.source.workspace_sites import launch_sites_elsewhere

MUTATIONS = frozenset({"++", "--", "=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<="})

_QUERY = re.compile(r"\b(cudaFunc[SG]et\w+|cudaOccupancy\w+|decltype)\s*\([^;]*$")
_TAKES_ADDRESS = re.compile(r"([=(,{?:]|\breturn|\*\s*\))\s*&?\s*(\w+\s*::\s*)*$")
_POSTFIX = re.compile(r"[\w.:]+(->\w+|\.\w+|\([^()]*\)|\[[^\[\]]*\])*")


def fixed_geometry_reason(source: Source, kernel: Kernel) -> str | None:
    """Why the kernel's grid and block must stay as they are, or None if kopt can rewrite every launch."""
    sites = find_launch_sites(source, kernel)
    if hidden := next((site for site in sites if site.in_macro), None):
        return f"its launch at line {hidden.line} is inside a macro"
    declarations = recent_unit(source, kernel.project).declarations
    on_device = [each for each in declarations if each.head.kind is Kind.KERNEL]
    if nested := next((site for site in sites for each in on_device if each.start < site.span.start < each.end), None):
        return f"another kernel launches it, at line {nested.line}"
    if line := _indirect_use(source, kernel) or _inactive_launch(recent_unit(source, kernel.project).main, kernel):
        return f"line {line} launches it in a way that kopt cannot rewrite"
    if elsewhere := launch_sites_elsewhere(source, kernel, kernel.project):
        return f"it is also launched in {elsewhere[0].source.path}, line {elsewhere[0].line}"
    return None


def at_site(expression: str, kernel: Kernel, site: LaunchSite) -> str | None:
    """An expression in the kernel's parameter names, in terms of the call's own arguments; None if it has none."""
    given = {
        parameter.name: argument.text
        for parameters, arguments in (
            (kernel.parameters, site.arguments),
            (kernel.template_parameters, site.template_arguments),
        )
        for parameter, argument in zip(parameters, arguments, strict=False)
    }
    needed = {each.name for each in kernel.parameters + kernel.template_parameters} & set(identifiers(expression))
    if any(name not in given or not MUTATIONS.isdisjoint(tokens(given[name])) for name in needed):
        return None
    values = {name: " ".join(given[name].split()) for name in needed}
    if expression.strip() in values:
        return values[expression.strip()]
    types = {each.name for each in kernel.template_parameters if each.type in ("typename", "class")}
    bare = {name for name, value in values.items() if name in types or _POSTFIX.fullmatch(value)}
    return replace_names(
        expression.strip(), {name: text if name in bare else wrapped(text) for name, text in values.items()}
    )


def _indirect_use(source: Source, kernel: Kernel) -> int | None:
    """The line where host code takes the kernel's address or hands it to a macro, other than to ask about it."""
    unit = recent_unit(source, kernel.project)
    code, name = unit.main.code, re.escape(kernel.name)
    use = re.compile(rf"(?<![\w.>]){name}\b\s*(<[^;<>()]*>\s*)?(?=[,;)}}:])")
    for declaration in unit.declarations:
        text = code[declaration.start : declaration.end]
        if declaration.head.kind in (Kind.KERNEL, Kind.INSTANTIATION) or kernel.name not in text:
            continue
        if "__device__" in text or re.search(rf"(?<!return)(?<=[\w>])(\s*[*&]\s*|\s+){name}\s*[,;)=]", text):
            continue  # A variable of the same name.
        for match in use.finditer(text):
            before = text[max(0, match.start() - 300) : match.start()]
            if _TAKES_ADDRESS.search(before) and not _QUERY.search(before):
                return line_of(source.text, declaration.start + match.start())
    return None


def _inactive_launch(file: File, kernel: Kernel) -> int | None:
    """The line of a launch that other build flags would switch on."""
    launch = re.compile(rf"\b{re.escape(kernel.name)}\s*(<[^;]*)?<\s*<\s*<")
    for start, end in file.dead + file.unlikely:
        found = launch.search(mask_literals(file.text[start:end]))
        if found and not re.search(r"#\s*if\s+0\b.*$", file.text[max(0, start - 100) : start]):
            return line_of(file.text, start + found.start())
    return None
