import re

import pytest
import torch

pytest.importorskip("numba_cuda")
from ops.backend import cuda
from ops.backend.codegen import cuda_compile, ptx_file
from ops.backend.kernel_code import Editor
from tests.support.emulator import scaling as gpu
from tests.support.emulator import stand_in_driver

pytestmark = pytest.mark.xdist_group("kernel_code")
X = torch.arange(5.0)
THREE, FIVE = "0f40400000", "0f40A00000"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def stand_in(monkeypatch, cache):
    monkeypatch.setenv("OPSWEEP_CACHE_DIR", str(cache))
    stand_in_driver.install(monkeypatch)


def load(*choices, threads=gpu.THREADS):
    """As a new process would."""
    return cuda.kernel(threads)(gpu.scaling)(*choices).on(0, 1)


@pytest.fixture
def dumped(tmp_path):
    Editor(tmp_path, [])
    load(3)
    [path] = tmp_path.iterdir()
    return path


def test_a_dump_from_the_cache_has_the_code_and_its_resources(dumped, tmp_path, monkeypatch):
    monkeypatch.delattr(cuda_compile, "compile_kernel")
    Editor(tmp_path / "again", [])
    assert gpu.run(load(3), X).equal(3 * X)
    text = (tmp_path / "again" / dumped.name).read_text()
    assert text == dumped.read_text()
    assert f".entry {dumped.stem}(" in text
    assert int(re.search(r"registers: (\d+)", text)[1]) > 0
    assert re.search(r"shared memory: (128|1152) bytes", text)  # the linker may count what sm_90 reserves
    for line in ("spills: 0 bytes stored", "param_2: .u64 count (int64)"):
        assert f"//| {line}" in text


def test_edited_code_runs_only_while_it_is_watched_and_never_enters_the_cache(dumped, tmp_path, cache):
    saved = "\ufeff" + dumped.read_text().replace(THREE, FIVE).replace("\n", "\r\n")
    dumped.write_bytes(saved.encode())
    before = {path: path.read_bytes() for path in cache.glob("*/*")}
    editor, launched = Editor(tmp_path / "again", [dumped]), []
    editor.check(dumped, X.device)
    launch = load(3)

    assert gpu.run(launch, X).equal(3 * X)
    editor.on_launch = launched.append
    assert gpu.run(launch, X).equal(5 * X)
    assert launched == [dumped.name]
    assert {path: path.read_bytes() for path in cache.glob("*/*")} == before
    again = (tmp_path / "again" / dumped.name).read_text()
    assert (again.count(FIVE), again.count("//| registers")) == (1, 1)


@pytest.mark.parametrize(
    ("pattern", "replacement", "words"),
    [
        (r"\bret;", "rett;", r"does not assemble for sm_90: line \d+: .*instruction.*`rett;`"),
        (r"sm_90", "sm_100", r"does not assemble for sm_90: .*\.target"),
        (r"\.entry \w+", ".entry mine", r"entry point must be called \w+scaling_3, and it has mine"),
        (r"(\.entry \w+\()", r"\1.param .u64 more,", "it has 4, and the kernel takes 3"),
        (r"\.param \.u64 (\w+_2)", r".param .u32 \1", r"param_2 is \.u32, and the kernel takes \.u64"),
        (r"(?s).+", "", "no `.entry`"),
    ],
)
def test_a_mistake_is_found_before_the_kernel_is_built(dumped, pattern, replacement, words):
    dumped.write_text(re.sub(pattern, replacement, dumped.read_text()))
    with pytest.raises(ValueError, match=words):
        Editor(None, [dumped]).check(dumped, X.device)


def test_a_misnamed_file_is_told_its_name(dumped):
    renamed = dumped.rename(dumped.with_name("mine.ptx"))
    with pytest.raises(ValueError, match=f"did you mean '{dumped.name}'"):
        Editor(None, [renamed]).check(renamed, X.device)


def test_without_its_heading_a_file_is_held_against_the_kernel_itself(dumped):
    bare = re.sub(r"//\|.*\n", "", dumped.read_text())
    dumped.write_text(re.sub(r"(\.entry \w+\()", r"\1.param .u64 more,", bare))
    Editor(None, [dumped]).check(dumped, X.device)
    with pytest.raises(ValueError, match="it has 4, and the kernel takes 3"):
        load(3)


def test_long_names_get_files_of_their_own_that_can_be_used(tmp_path):
    editor = Editor(tmp_path, [])
    load(3, "x" * 300)
    [path] = tmp_path.iterdir()
    editor.check(path, X.device)
    assert path.name != ptx_file.file_name(gpu.kernel(3, "x" * 301).name)


def test_two_kernels_never_share_a_file(dumped):
    with pytest.raises(ValueError, match=f"share the file {dumped.name}"):
        load(3, threads=64)
