"""Compiles one instance of a kernel with no launch and no plan, for its assembly."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

from kopt_daemon.core.assembly import CompiledInstance
from kopt_daemon.core.build import INSTANCE_NAMES, CompileFailure, compiled_path
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.annotations.parser import read_annotations
from kopt_daemon.source.declarations.kernels import instantiations
from kopt_daemon.source.launches.routes import guessed_instance
from kopt_daemon.source.launches.sites import using_views, with_users
from kopt_daemon.source.preprocessing.unit import load_unit, recent_unit
from kopt_daemon.workload.built_instances import built_instances
from kopt_daemon.workload.planning import KernelCompiler, KernelError

_MOST_ROUTES = 48


def compile_instance(source: Source, kernel: Kernel, card: DeviceFacts, arguments: str, path: str) -> CompiledInstance:
    """`arguments` are such as `<float, 4>`, or empty for the first instance that compiles. Errors name `path`."""
    source = with_users(source, kernel)
    for view in source.views():
        load_unit(view, kernel.project)  # Notices a changed header.
    target, name = KernelCompiler(source, kernel, kernel.project, card), kernel.qualified_name
    if arguments and not kernel.template_parameters:
        raise InputError(f"`{name}` is not a template.", "Leave out the arguments.")
    known = list(dict.fromkeys(_known_instances(target))) if kernel.template_parameters else [name]
    known = known or ([] if arguments else built_instances(source, kernel, card.arch))
    failures = []
    for instance in [name + arguments] if arguments else known[:3] or [guessed_instance(kernel)]:
        try:
            program, binary = target.slice([instance]), target.compile([instance])
            return CompiledInstance(
                program=program, binary=binary, known=tuple(known), guessed=not (known or arguments)
            )
        except KernelError as error:
            failures.append((instance, error.failure))
    instance, failure = failures[0]
    cause = f"`{instance}` does not compile: {_message(failure, source.path, path)}"
    if not kernel.template_parameters or (instance in known and not _is_in_name(failure)):
        raise InputError(cause)
    parameters = ", ".join(each.name or each.type for each in kernel.template_parameters)
    fix = f"Name an instance, as in `{name}<{parameters}>`" + (f"; the code has `{known[0]}`." if known else ".")
    raise InputError(f"{cause.rstrip('.')}.", fix)


def _known_instances(target: KernelCompiler) -> Iterator[str]:
    """Those that are annotated, else launched or explicitly instantiated. The first is the one that kopt times."""
    source, kernel = target.source, target.kernel
    annotations = read_annotations(source, kernel)
    if annotations.instances:
        yield from (each.text for each in annotations.instances)
        return
    for route in target.routes(annotations)[:_MOST_ROUTES]:
        with suppress(InputError):
            yield route.launched(annotations, target.card)
    names, types = [each.name for each in kernel.template_parameters], [each.type for each in kernel.parameters]
    for view in using_views(source, kernel):
        for each in instantiations(recent_unit(view, kernel.project), kernel.name, names, types):
            yield f"{kernel.qualified_name}<{', '.join(each.arguments)}>"


def _is_in_name(failure: CompileFailure) -> bool:
    return failure.file == INSTANCE_NAMES


def _message(failure: CompileFailure, compiled_as: str, path: str) -> str:
    if _is_in_name(failure):
        return failure.text
    if failure.file == compiled_path(compiled_as):
        return f"{PurePath(path).name}:{failure.line}: {failure.text}{failure.advice}"
    return failure.message
