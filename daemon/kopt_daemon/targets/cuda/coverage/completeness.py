"""Extends a trial's verdict to the build variants and the template instances that it did not run."""

from collections.abc import Awaitable, Callable, Sequence

from kopt_daemon.core.build import CompiledKernel, VariantTrial
from kopt_daemon.core.errors import InputError, KilledError, UnavailableError
from kopt_daemon.core.outcome import Check, Coverage, MissedLine, Outcome, describe_missed
from kopt_daemon.source.slices.slicing import code_fingerprint

Judge = Callable[[CompiledKernel, CompiledKernel], Awaitable[Outcome]]


async def with_every_build(
    outcome: Outcome,
    pair: tuple[CompiledKernel, CompiledKernel],
    variants: Sequence[VariantTrial] | Outcome,
    judge: Judge,
) -> Outcome:
    """`variants` is an outcome if one of them does not compile."""
    if outcome.coverage is None:
        return outcome
    if isinstance(variants, Outcome):
        return variants.model_copy(update={"device": outcome.device})
    coverage = outcome.coverage
    missed = [*coverage.missed, *_unplanned_instances(*pair)]
    for variant in variants:
        result = await _attempt(variant, judge)
        if result is None:
            missed += variant.changed
        elif result.coverage is None:
            return result.model_copy(update={"reason": f"With {variant.name}: {result.reason}"})
        else:
            own = result.coverage
            missed = [each for each in missed if not each.by_dispatch or each in own.missed]
            others = (each for each in own.missed if not each.by_dispatch)
            missed += [each.model_copy(update={"why": f"{each.why} with {variant.name}"}) for each in others]
            counts = {"lines": coverage.lines + own.lines, "reached": coverage.reached + own.reached}
            coverage = coverage.model_copy(update={**counts, "variants": (*coverage.variants, variant.name)})
    first_of_each = {(each.file, each.line): each for each in reversed(missed)}
    lines = max(coverage.lines, coverage.reached + len(first_of_each))
    update = {"lines": lines, "missed": tuple(first_of_each[place] for place in sorted(first_of_each))}
    return _with_coverage(outcome, coverage.model_copy(update=update))


async def _attempt(variant: VariantTrial, judge: Judge) -> Outcome | None:
    """None if this device cannot run the variant, or the original fails in it."""
    try:
        return await judge(*variant.pair) if variant.pair else None
    except KilledError:
        raise
    except (InputError, UnavailableError):
        return None


def _unplanned_instances(original: CompiledKernel, candidate: CompiledKernel) -> list[MissedLine]:
    """Only changed code needs to run in them: a change of geometry alone is refused while a launch has no plan."""
    kernel, built = original.kernel, {build.instance for build in original.builds}
    is_changed = len({code_fingerprint(side.builds[0].program.text) for side in (original, candidate)}) > 1
    lacking = [each for each in original.unplanned if kernel.template_parameters and each.instance not in built]
    return [
        MissedLine(
            file=kernel.file,
            line=kernel.line,
            why=f"{f'`{each.instance}`' if each.instance else 'the instance'} at {each.place} never ran, since kopt "
            f"has no plan for it ({each.reason.rstrip('.')})",
        )
        for each in (lacking if is_changed else ())
    ]


def _with_coverage(outcome: Outcome, coverage: Coverage) -> Outcome:
    detail = f"{coverage.reached} of {coverage.lines} new or changed lines ran"
    if len(coverage.instances) > 1:
        detail += f"; instances: {', '.join(coverage.instances)}"
    if len(coverage.variants) > 1:
        detail += f"; build variants: {', '.join(coverage.variants)}"
    check = Check(name="coverage", status="failed" if coverage.missed else "passed", detail=detail)
    outcome = outcome.model_copy(update={"coverage": coverage, "checks": (*outcome.checks, check)})
    if not coverage.missed:
        return outcome
    reason = (
        f"No difference was seen, but changed code never ran. {describe_missed(coverage.missed)} "
        "Keep such code as the original has it, and drop new paths that are not needed."
    )
    return outcome.model_copy(
        update={"verdict": "unverified", "reason": reason, "speedup": None, "interval": None, "shapes": ()}
    )
