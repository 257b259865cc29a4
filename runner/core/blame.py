"""Which rows a failure costs. The worker asks after an exception, and the parent after a crash or a hang."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from runner.core.case import Case, name_of
from runner.core.outcome import Failure, Mark, StepKind

UNPROBED = (
    "the reference crashed on a probe, so there were none: mark the input that it cannot take as `fixed`"
)


def failures(
    case: Case, pending: Collection[int], step: StepKind, failure: Failure
) -> Sequence[Failure | Mark]:
    """Spreads a `failure` during `step` over the impls, of those `pending`, that cannot go on."""
    if step == StepKind.PROBE:
        return [Mark(index, "notes", UNPROBED) for index in pending]
    if step >= StepKind.IMPL and failure.index in pending:
        return [failure]
    if step != StepKind.REFERENCE or failure.index not in pending:
        what = "making the inputs" if step == StepKind.INPUTS else "the worker"
        return [replace(failure, index=index, reason=f"{what} failed: {failure.reason}") for index in pending]

    reference = case.impls[failure.index].reference
    if reference.in_float64:
        reason = f"the baseline {case.baseline} failed as the float64 reference ({failure.reason}); "
        reason += f"mend it, or name a `reference:` in {case.file}, or say `float64: false` there"
    else:
        name = case.baseline if reference.is_baseline else name_of(reference.function)
        reason = f"the reference {name} failed: {failure.reason}"

    def status_of(index: int) -> str:
        its_own = reference.is_baseline and case.impls[index].name == case.baseline
        return failure.status if its_own or failure.status == "oom" else "error"

    sharing = (index for index in pending if case.impls[index].reference is reference)
    return [Failure(index, status_of(index), reason, failure.traceback) for index in sharing]
