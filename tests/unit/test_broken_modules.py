import pytest

from tests.support.command import quickly, write

OP = """
    inputs: [{size: [4]}]
    impls:
      torch: torch.neg
      syntax: typo.neg
      raises: raises.neg
      exits: exits.neg
      lacks: lacks.neg
      inner: package.inner.neg
      checked: {call: torch.neg, check: raises.check}
      last: torch.negative
"""
MODULES = {
    "typo.py": "def neg(x):\n    return -x)",
    "raises.py": "raise OSError('undefined symbol')",
    "exits.py": "import sys; sys.exit(3)",
    "lacks.py": "import no_such_library",
    "package/__init__.py": "",
    "package/inner.py": "from torch import no_such_name",
}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("broken"), {"op/mine.yaml": OP} | MODULES)
    return quickly(folder, "op=mine", config=folder)


@pytest.mark.parametrize(
    ("impl", "words"),
    [
        ("syntax", "SyntaxError: unmatched ')' (typo.py, line 2)"),
        ("raises", "OSError: undefined symbol"),
        ("exits", "sys.exit(3)"),
        ("lacks", "No module named 'no_such_library'"),
        ("inner", "no_such_name"),
        ("checked", "undefined symbol"),
    ],
)
def test_a_module_that_fails_on_import_costs_its_own_rows(sweep, impl, words):
    assert sweep.row(impl)["status"] == "error"
    assert words in sweep.row(impl)["reason"]
    assert (sweep.row("torch")["status"], sweep.row("last")["status"], sweep.code) == ("ok", "ok", 1)


@pytest.mark.parametrize("path", ["absent.neg", "package.absent.neg", "package.absent", "package.__doc__"])
def test_a_path_that_names_nothing_is_a_mistake_in_the_file(tmp_path, path):
    write(tmp_path, {"op/mine.yaml": f"inputs: [{{size: [4]}}]\nimpls: {{mine: {path}}}"} | MODULES)
    quickly(tmp_path, "op=mine", config=tmp_path).assert_refused("mine.yaml", path)
