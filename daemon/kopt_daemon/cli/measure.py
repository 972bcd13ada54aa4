"""`kopt check`, `bench`, `profile` and `compare`."""

from argparse import Namespace
from functools import partial

from kopt_daemon.cli.baseline import Baseline, save_baseline
from kopt_daemon.cli.command import Answer, Session, open_source
from kopt_daemon.cli.views import draw_analysis, draw_outcome, draw_timings
from kopt_daemon.model.errors import InputError
from kopt_daemon.service.protocol import BenchRequest, CheckRequest, CompareRequest, ProfileRequest
from kopt_daemon.source.python_targets import is_python_target

_PYTHON_FLAGS = {
    **{name: f"--{name}" for name in ("inputs", "tf32", "precision", "warmup", "repeat", "unconfined")},
    "tolerance": "--tol",
    "compiled": "--compile",
    "seconds": "--timeout",
}


async def check(session: Session) -> Answer:
    report = await session.call(CheckRequest(**session.kernel_fields(), arch=session.options.arch))
    data, draw = report.model_dump(mode="json"), partial(draw_analysis, report=report)
    if any(kernel.compiles for kernel in report.kernels):
        return Answer(data, draw)
    return Answer({"error": report.kernels[0].reason, **data}, draw, InputError.exit_status)


async def bench(session: Session) -> Answer:
    options = session.options
    named = [each for each in (options.file, options.candidate) if each is not None]
    fields = None if takes_as_python(options, named, most=1) else session.kernel_fields()
    if options.fail_slower is not None and not options.baseline:
        raise InputError("--fail-slower needs --baseline FILE. Make one with --save-baseline FILE.")
    baseline = Baseline.load(options.baseline, options.fail_slower) if options.baseline else None
    if fields is None:
        from kopt_daemon.cli import python

        report, answer = await python.bench(session, named)
    else:
        report = await session.call(BenchRequest(**fields, kernel_shapes=baseline.shapes() if baseline else {}))
        answer = Answer(report.model_dump(mode="json"), partial(draw_timings, report=report))
    if baseline:
        answer = baseline.judge(report, whole_file=options.kernel is None and options.line is None)
    if options.save_baseline and not answer.status:
        save_baseline(options.save_baseline, report)
    return answer


async def profile(session: Session) -> Answer:
    options = session.options
    if takes_as_python(options, [each for each in (options.file, options.candidate) if each is not None], most=1):
        from kopt_daemon.cli import python_profile

        return await python_profile.profile(session)
    report = await session.call(ProfileRequest(**session.kernel_fields()))
    return Answer(report.model_dump(mode="json"), partial(draw_analysis, report=report))


async def compare(session: Session) -> Answer:
    options = session.options
    named = [
        each for each in (options.ref, options.file, options.candidate, options.newer, options.test) if each is not None
    ]
    options.GPU_IDS = options.GPU_IDS or options.device_idx
    if not 2 <= len(named) <= 3:
        raise InputError("Name the ORIGINAL and the CANDIDATE. See `kopt compare --help`.")
    if takes_as_python(options, named, most=2):
        from kopt_daemon.cli import python

        return await python.compare(session, named)
    options.file, options.candidate = named
    request = CompareRequest(**session.kernel_fields(), candidate=open_source(options.candidate))
    outcome = await session.call(request)
    return Answer(outcome.model_dump(mode="json"), partial(draw_outcome, outcome=outcome), int(outcome.rejected))


def takes_as_python(options: Namespace, named: list[str], most: int) -> bool:
    """With --kernel or --line, a .py file stands for the CUDA in its strings. CUDA takes at `most` so many files."""
    if options.kernel is None and options.line is None and is_python_target(named[0]):
        return True
    if len(named) > most:
        raise InputError(f"Unrecognized arguments: {named[-1]}. See `kopt {options.command} --help`.")
    if flag := next((flag for name, flag in _PYTHON_FLAGS.items() if getattr(options, name, None)), None):
        raise InputError(f"{flag} is for Python targets, and {named[0]} is taken as CUDA. Leave it out.")
    return False
