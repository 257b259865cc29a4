"""Which rows a failure costs. The worker asks after an exception, and the parent after a crash or a hang."""

from collections.abc import Collection

from runner.protocol import Failure, Step
from runner.spec import CaseSpec


def failures(case: CaseSpec, pending: Collection[int], step: Step, failure: Failure) -> list[Failure]:
    """Spreads a `failure` during `step` over the impls, of those `pending`, that cannot go on."""
    status, reason = failure.status, failure.reason
    if step == Step.IMPL and failure.index in pending:
        return [failure]
    if step != Step.REFERENCE or failure.index not in pending:
        what = "making the inputs" if step == Step.INPUTS else "the worker"
        return [Failure(index, status, f"{what} failed: {reason}") for index in pending]

    reference = case.impls[failure.index].reference
    if reference.in_float64:
        told = f"the baseline {case.baseline} failed as the float64 reference ({reason}); "
        told += f"mend it, or name a `reference:` in {case.file}"
    else:
        told = f"the reference {reference.path} failed: {reason}"

    def status_of(index: int) -> str:
        its_own = reference.in_float64 and case.impls[index].name == case.baseline
        return status if its_own or status == "oom" else "error"

    return [Failure(i, status_of(i), told) for i in pending if case.impls[i].reference == reference]
