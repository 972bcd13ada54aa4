"""`kopt check`, `bench`, `profile` and `compare`."""

from functools import partial

from kopt_daemon.cli.baseline import Baseline, save_baseline
from kopt_daemon.cli.command import Answer, Session, open_source
from kopt_daemon.cli.views import draw_analysis, draw_outcome, draw_timings
from kopt_daemon.model.errors import InputError
from kopt_daemon.service.protocol import BenchRequest, CheckRequest, CompareRequest, ProfileRequest


async def check(session: Session) -> Answer:
    report = await session.call(CheckRequest(**session.kernel_fields(), arch=session.options.arch))
    data, draw = report.model_dump(mode="json"), partial(draw_analysis, report=report)
    if any(kernel.compiles for kernel in report.kernels):
        return Answer(data, draw)
    return Answer({"error": report.kernels[0].reason, **data}, draw, InputError.exit_status)


async def bench(session: Session) -> Answer:
    options, fields = session.options, session.kernel_fields()
    if options.fail_slower is not None and not options.baseline:
        raise InputError("--fail-slower needs --baseline FILE. Make one with --save-baseline FILE.")
    baseline = Baseline.load(options.baseline, options.fail_slower) if options.baseline else None
    report = await session.call(BenchRequest(**fields, kernel_shapes=baseline.shapes() if baseline else {}))
    answer = Answer(report.model_dump(mode="json"), partial(draw_timings, report=report))
    if baseline:
        answer = baseline.judge(report, whole_file=options.kernel is None and options.line is None)
    if options.save_baseline and not answer.status:
        save_baseline(options.save_baseline, report)
    return answer


async def profile(session: Session) -> Answer:
    report = await session.call(ProfileRequest(**session.kernel_fields()))
    return Answer(report.model_dump(mode="json"), partial(draw_analysis, report=report))


async def compare(session: Session) -> Answer:
    request = CompareRequest(**session.kernel_fields(), candidate=open_source(session.options.candidate))
    outcome = await session.call(request)
    return Answer(outcome.model_dump(mode="json"), partial(draw_outcome, outcome=outcome), int(outcome.rejected))
