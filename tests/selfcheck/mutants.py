"""Right and wrong candidates for any KernelBench problem. Each is the body of a `forward(self, x, *rest)`."""

from pathlib import Path

RIGHT = {
    "same": "return own(x, *rest)",
    "other_kernels": "with torch.backends.mkldnn.flags(enabled=False):\n            return own(x, *rest)",
    "through_a_copy": "return own(*deepcopy((x, *rest))).clone()",
}
WRONG = {
    "zeros": "return torch.zeros_like(own(x, *rest))",
    "assumes_positive": "return own(x.abs(), *rest)",
    "skips_the_last_inputs": "x = x.contiguous().clone(); x.view(-1)[-32:] = 0; return own(x, *rest)",
    "repeats_the_first_row": "x = x.clone(); x[-1] = x[0]; return own(x, *rest)",
    "two_percent_high": "return 1.02 * own(x, *rest)",
}
_CANDIDATE = """
from copy import deepcopy

class ModelNew(Model):
    def forward(self, x, *rest):
        own = super().forward
        {body}
"""


def write(problem: Path, folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True)
    for name in names:
        (folder / f"{name}.py").write_text(
            problem.read_text() + _CANDIDATE.format(body=(RIGHT | WRONG)[name])
        )
