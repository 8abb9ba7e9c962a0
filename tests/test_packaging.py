"""The package works where users get it: from a wheel and from a git URL, away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.programs import need

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
NOT_SHIPPED = {"benchmarks", "build", "dist", "docs", "examples", "tests"}


def run(*command, cwd):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))
    }
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments, cwd):
    """Without a network: it builds with the installed setuptools, and installs no dependencies."""
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-index", "--no-build-isolation", cwd=cwd)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, as building leaves files behind."""
    copy = tmp_path_factory.mktemp("source") / "rpki-supervisor"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    )
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(source, folder / "source")
    pip("wheel", folder / "source", cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def installed_name(path):
    folder, *rest = path.parts
    return "/".join(["rpki_supervisor", *([] if folder == FOLDERS["rpki_supervisor"] else [folder]), *rest])


def test_the_wheel_holds_every_module_and_data_file_and_nothing_else(source, wheel):
    files = [path.relative_to(source) for path in source.glob("*/**/*") if path.is_file()]
    packages = {path.parent.name for path in source.glob("*/__init__.py")} - NOT_SHIPPED
    expected = {installed_name(path) for path in files if path.parts[0] in packages}
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == expected
    assert {"rpki_supervisor/py.typed", "rpki_supervisor/service/cli/__init__.py"} <= held


def assert_installs_and_runs_the_demo(requirement, folder):
    home = folder / "environment"
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", vars={"base": home, "platbase": home})
    scripts = Path(paths["scripts"])
    # A folder that a .pth file names lends its libraries, but not the editable install in its own .pth files.
    Path(paths["purelib"], "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    run(scripts / "python", "-m", "pip", "install", *options, requirement, cwd=folder)

    where = run(scripts / "python", "-c", "import rpki_supervisor.model as m; print(m.__file__)", cwd=folder)
    assert Path(where.strip()).is_relative_to(home)
    output = run(scripts / "rpki-supervisor", "demo", cwd=folder)
    assert "invalid" in output


def test_the_wheel_installs_and_runs_the_demo(wheel, tmp_path):
    assert_installs_and_runs_the_demo(wheel, tmp_path)


def test_a_git_url_installs_and_runs_the_demo(source, tmp_path):
    git, repository = need("git"), tmp_path / "repository"
    shutil.copytree(source, repository)
    shutil.copy(ROOT / ".gitignore", repository)
    run(git, "init", "--quiet", cwd=repository)
    run(git, "add", ".", cwd=repository)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    run(git, *identity, "commit", "--quiet", "--message", "Copy", cwd=repository)
    assert_installs_and_runs_the_demo(f"git+{repository.as_uri()}", tmp_path)
