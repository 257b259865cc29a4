"""Real installs into new environments, which borrow only the dependencies of this one."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import runner

ROOT = Path(__file__).parents[2]
PACKAGED = {"ops": "ops", "runner": "runner", "conf": "runner/conf"}
PIP_INSTALL = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]

pytestmark = pytest.mark.xdist_group("install")


def call(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in PACKAGED:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "All"]):
        call(*git, *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """Built from the source distribution, so it tests that too."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, checkout, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


def test_the_wheel_has_every_file_and_no_other(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {
        f"{place}/{path.relative_to(ROOT / name)}"
        for name, place in PACKAGED.items()
        for path in files_in(ROOT / name)
    }
    assert {"ops/py.typed", "runner/py.typed"} <= packed


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_runs_in_another_folder_and_is_never_written_to(origin, checkout, wheel, tmp_path):
    home, work = tmp_path / "env", tmp_path / "work"
    work.mkdir()
    venv.create(home)
    python = home / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    borrowed = [entry for entry in sys.path if entry.endswith("-packages")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    source = wheel if origin == "wheel" else f"git+{checkout.as_uri()}"
    call(python, *PIP_INSTALL, "--ignore-installed", source, cwd=work)

    def state():
        return {path: path.lstat().st_mtime_ns for path in home.rglob("*")}

    call("chmod", "-R", "a-w", home)  # which does not stop root, so the files are compared too
    try:
        before = state()
        where = call(python, "-c", "import ops, runner; print(ops.__file__, runner.__file__)", cwd=work)
        assert [packages in Path(file).parents for file in where.split()] == [True, True]
        table = call(
            python, "-m", "runner", "op=hbc", "dtype=half", "device=cpu", "timing=quick", "-m", cwd=work
        )
        assert "by_feature" in table
        assert set(runner.load(work / "outputs" / "latest").query("impl == 'numba'")["status"]) == {"ok"}
        assert "<svg" in (work / "outputs" / "latest" / "report.html").read_text()
        assert "sparse_linear" in call(home / "bin" / "opsweep", "list", cwd=work)
        call(home / "bin" / "opsweep", "op=quantize", "shape=tiny", "impl=torch", "device=cpu", cwd=work)
        assert state() == before
    finally:
        call("chmod", "-R", "u+w", home)
