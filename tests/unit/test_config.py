import json

import pytest

from tests.support.command import opsweep, quickly, spawned, write

OP = "inputs:\n  - size: [rows, cols]\nimpls:\n  eager: torch.neg\n"
SHAPE = "rows: 2\ngrid:\n  cols: [1000, 3]\n"
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


def shapes(outcome):
    return [json.loads(shape) for shape in outcome.rows["shape"]]


def test_files_as_editors_save_them_give_the_clean_result(tmp_path):
    saved = {
        "clean.yaml": lambda text: text.encode(),
        "bom.yaml": lambda text: ("\ufeff# a comment\n" + text).encode(),
        "crlf.yaml": lambda text: text.replace("\n", "\r\n").encode(),
        "utf16.yaml": lambda text: text.encode("utf-16"),
        "utf16be.yaml": lambda text: ("\ufeff" + text).encode("utf-16-be"),
        "short.yml": lambda text: text.encode(),
        "128.yaml": lambda text: text.replace("1000", "1e3").encode(),
        "spaced.yaml": lambda text: text.replace("1000", "1_000").encode(),
        "padded.yaml": lambda text: text.replace("1000", "01000").encode(),
    }
    for name, save in saved.items():
        stem, suffix = name.split(".")
        write(tmp_path, {f"op/{name}": save(OP), f"shape/{stem}/default.{suffix}": save(SHAPE)})
    names = [name.split(".")[0] for name in saved]

    outcome = quickly(tmp_path, f"op={','.join(names)}", config=tmp_path)

    outcome.assert_all_ok()
    assert list(outcome.rows["op"].unique()) == names
    assert list(outcome.rows["shape"]) == ['{"cols": 1000, "rows": 2}', '{"cols": 3, "rows": 2}'] * len(names)


def test_overrides_as_people_type_them_give_the_clean_result(tmp_path):
    write(tmp_path, {"op/mine.yaml": OP, "shape/mine/default.yaml": SHAPE})
    typed = ["op=mine", "-m", "dtype=FP16,", "torch.float16,bf16", "-cd", ".", "shape.cols=1e6,1_000_000"]
    outcome = opsweep(tmp_path, *typed, "device=CPU", "+shape.rows=1", "timing.iters=1e1", "timing=quick")
    outcome.assert_all_ok()
    assert outcome.rows[["dtype", "samples"]].values.tolist() == [["half", 10], ["bfloat16", 10]]
    assert list(outcome.rows["shape"]) == ['{"cols": 1000000, "rows": 1}'] * 2


def test_plain_fields_grids_and_cases_mix(tmp_path):
    mixed = "rows: 1\ngrid: {cols: [2, 3]}\ncases: [{}, {rows: 4, cols: 5}, {rows: 6, grid: {cols: [7]}}]"
    write(
        tmp_path,
        {"op/mine.yaml": OP, "shape/mine/default.yaml": mixed, "shape/mine/more.yaml": "{rows: 1, cols: 2}"},
    )
    outcome = quickly(tmp_path, "op=mine", "shape=glob(*)", config=tmp_path)
    assert [(shape["rows"], shape["cols"]) for shape in shapes(outcome)] == [(1, 2), (1, 3), (4, 5), (6, 7)]


def test_a_users_shapes_join_a_built_in_op_and_win_over_its_own(tmp_path):
    write(tmp_path, {"shape/hbc/mine.yaml": "num_logits: 7", "shape/hbc/tiny.yml": "num_logits: 9"})
    chosen = ["op=hbc", "variant=plain", "impl=torch", "dtype=float", "shape=mine,tiny,default"]
    outcome = quickly(tmp_path, *chosen, config=tmp_path)
    assert [(shape["num_logits"], shape["num_bins"]) for shape in shapes(outcome)] == [
        (7, 5000),
        (9, 5000),
        (5000, 5000),
    ]


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("op=hcb", ["unknown op 'hcb'", "'hbc'"]),
        ("op=hbc dtpye=half", ["'dtpye'", "'dtype'"]),
        ("op=hbc dtype=hlaf", ["'hlaf'", "'half'"]),
        ("op=hbc impl=numba,troch", ["hbc.yaml", "'troch'", "'torch'"]),
        ("op=hbc variant=generci", ["'generic'"]),
        ("op=hbc shape=larg", ["'large'"]),
        ("op=hbc shape.num_logit=5", ["hbc.yaml", "'num_logits'"]),
        ("op=hbc shape.num_logits=-5", ["shape.num_logits", "-5"]),
        ("op=hbc shape.num_logits=2**20", ["2**20"]),
        ("op=hbc shape.num_logits=1,000,000", ["1_000_000"]),
        ("op=hbc shape.num_logits=range(0,1000000000)", ["100,000"]),
        ("op=hbc timing.timeout=5", ["'timing.timeout_s'"]),
        ("op=hbc timing.iters=0", ["timing.iters"]),
        ("op=hbc timing.iters=many", ["timing.iters", "many"]),
        ("op=hbc timing.cache=warm", ["cold", "hot"]),
        ("op=hbc threads=0", ["threads"]),
        ("op=hbc device=cuda:x", ["cuda:0"]),
        ("op=hbc --multi", ["'--multirun'"]),
        ("op=hbc --config-dir nowhere", ["nowhere", "not a folder"]),
        ("dtype=half", ["op=hbc"]),
        ("hbc", ["'op=hbc'"]),
        ("resume nowhere", ["not a run"]),
    ],
)
def test_a_mistake_in_the_command_is_one_line(tmp_path, typed, words):
    opsweep(tmp_path, *typed.split()).assert_refused(*words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("op/mine.yaml", OP.replace("impls", "impl"), ["'impl'", "'impls'"]),
        ("op/mine.yaml", OP.replace("size", "szie"), ["inputs[0]", "'size'"]),
        ("op/mine.yaml", OP + "  mine: {call: torch.neg, complie: true}", ["impls.mine", "'compile'"]),
        ("op/mine.yaml", OP + "matrix: [rows]", ["matrix", "must name two"]),
        ("op/mine.yaml", OP + "matrix: [rows, col]", ["matrix", "'cols'"]),
        ("op/mine.yaml", OP + "baseline: egaer", ["'eager'"]),
        ("op/mine.yaml", OP.replace("  eager", "\teager"), [":4:", "tab"]),
        ("op/mine.yaml", OP + "  eager: torch.abs", [":5:", "duplicate key 'eager'"]),
        ("op/mine.yaml", OP.replace("rows", "-4"), ["-4"]),
        ("op/mine.yaml", "# nothing yet\n", ["empty"]),
        ("op/mine.yaml", OP.replace("torch.neg", "troch.neg"), ["no module 'troch'", "'torch'"]),
        ("op/mine.yaml", OP.replace("torch.neg", "torch.sofmax"), ["no 'sofmax'", "'softmax'"]),
        ("op/mine.yaml", OP.replace("torch.neg", "'__import__(\"os\").abort()'"), ["dotted path"]),
        ("op/mine.yaml", OP + "kwargs: !!python/object/apply:os.abort []", ["python/object"]),
        ("op/mine.yaml", OP.replace("size: [rows, cols]", "file: x.npy"), ["no file", "x.npy"]),
        ("op/mine.yaml", OP + "kwargs: {a: '${nothing}'}", ["nothing"]),
        ("op/mine.yaml", OP + "#" * 1_000_000, ["1 MB"]),
        ("op/mine.yaml", BOMB, ["aliases"]),
        ("op/mine.yaml", "a: &a [*a]", ["contains itself"]),
        ("op/mine.yaml", OP.encode() + b"# caf\xe9", [":5:", "UTF-8"]),
        ("op/mine.yaml", OP.encode("utf-16-le"), [":1:", "UTF-8"]),
        ("op/mine.yaml", OP + "rtol: much", ["rtol", "number", "'much'"]),
        ("op/mine.yaml", OP + "  mine: {call: torch.neg, backward: true}", ["impls.mine", "further out"]),
        ("op/mine.yaml", OP + "  mine: {call: torch.neg, setup: a.b}", ["impls.mine", "one of them"]),
        ("op/mine.yaml", OP + "needs: {device: cpu}", ["needs", "'devices'"]),
        ("op/mine.yaml", OP + "needs: {devices: cdua}", ["needs.devices", "'cuda'"]),
        ("op/mine.yaml", OP + "inplace: [-1]", ["inplace[0]", "-1"]),
        ("op/mine.yml", OP, ["one name"]),
        ("shape/mine/default.yaml", "rows: 2\ncosl: 3", ["'cosl'", "'cols'"]),
        ("shape/mine/default.yaml", "rows: 2\ngird: {cols: [3]}", ["'gird'", "'grid'"]),
        ("shape/mine/default.yaml", "rows: 2\ncols: [3, 4]", ["cols", "`grid:`"]),
        ("shape/mine/default.yaml", "rows: -2\ncols: 3", ["rows", "-2"]),
        ("shape/mine/default.yaml", "rows: 2.5\ncols: 3", ["rows", "2.5"]),
        ("shape/mine/default.yaml", "", ["empty"]),
        ("shape/mine/default.yaml", f"grid: {{rows: {[*range(400)]}, cols: {[*range(400)]}}}", ["160,000"]),
        ("shape/hbc/default.yaml", "num_logit: 5", ["'num_logits'"]),
        ("timing/default.yaml", "timeout: 5", ["'timeout_s'"]),
        ("sweep/mine.yaml", "op: mine\nshpae: all", ["'shape'"]),
        ("runner.py", "", ["clash"]),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_in_a_file_is_one_line_that_names_it(tmp_path, file, content, words):
    write(tmp_path / "conf", {"op/mine.yaml": OP, "shape/mine/default.yaml": SHAPE} | {file: content})
    chosen = "sweep=mine" if file.startswith("sweep") else "op=mine,hbc"
    opsweep(tmp_path, "--config-dir=conf", chosen, "device=cpu").assert_refused(
        file.rpartition("/")[2], *words
    )
    assert not list(tmp_path.glob("outputs/*"))


def test_no_break_spaces_and_an_ascii_locale_do_no_harm(tmp_path):
    write(tmp_path, {"op/mine.yaml": OP.replace(" ", "\xa0") + "description: Zoë"})
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    outcome = spawned(tmp_path, "--config-dir=.", "op=mine", "--cfg", "job", env=ascii_only)
    assert "    eager: torch.neg" in outcome.out
    assert "description: Zo?" in outcome.out
