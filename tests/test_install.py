"""The package as users get it. Its dependencies come from the environment that runs the tests."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

WORKLOADS = """
from tvm import te
def mine():
    x = te.placeholder((8, 32), name="x")
    k = te.reduce_axis((0, 32), "k")
    return [x, te.compute((8,), lambda i: te.sum(x[i, k], axis=k), "y")]
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that no build leaves anything in it."""
    copy = tmp_path / "source"
    for name in ("harl", "search_policies", "cost_models", "workloads"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # From the sdist.
    return str(next((source / "dist").glob("*.whl")))


def git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Import"]):
        run(*git, *step, cwd=source)
    return f"git+{source.as_uri()}"


def installed(package, site):
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, package)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "harl"}
    return {path.relative_to(site) for path in (site / "harl").rglob("*")}


@pytest.mark.slow
def test_an_installed_copy_tunes_beside_the_users_own_workloads_file(source, tmp_path):
    site = tmp_path / "site"
    from_git = installed(git_url(source), tmp_path / "other")
    assert installed(wheel(source), site) == from_git
    assert {Path("harl/py.typed"), Path("harl/measure/rpc/guard.c")} <= from_git
    shutil.rmtree(source)

    Path("workloads.py").write_text(WORKLOADS)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    output = run(sys.executable, "-c", "import harl; print(harl.__file__)", env=environment)
    assert output == f"{site / 'harl' / '__init__.py'}\n"
    command = [site / "bin" / "harl", "tune", "workloads.py:mine", "--max-trials", "1", "--json"]
    assert json.loads(run(*command, env=environment))["trials"] == 1


def test_the_list_for_old_tvms_is_every_dependency_but_tvm():
    listed = (ROOT / "requirements-ansor.txt").read_text().splitlines()
    block = (
        (ROOT / "pyproject.toml").read_text().partition("\ndependencies = [")[2].partition("\n]")[0]
    )
    declared = [line.strip(' ",') for line in block.splitlines() if line.strip().startswith('"')]
    assert [x for x in listed if x[0] != "#"] == [x for x in declared if "apache-tvm" not in x]


def test_nothing_installs_harl_by_its_name_which_on_pypi_is_anothers():
    by_name = re.compile(
        r"""\bharl\[|\b(pip[3x]?|uv|poetry|conda) (install|add)( +-\S+)* +['"]?harl\b(?![/-]| @)""",
        re.IGNORECASE,
    )
    for name in ("harl", "harl" + "[cuda]", "-U 'HARL>=1'"):
        assert by_name.search(f"pip install {name}")
    folders = (
        ".ci benchmarks cost_models docs harl search_policies tests training tutorials workloads"
    )
    files = [*ROOT.iterdir(), *(p for each in folders.split() for p in (ROOT / each).rglob("*"))]
    texts = [p for p in files if p.is_file() and p.suffix in ("", ".md", ".py", ".toml", ".txt")]
    assert [p for p in texts if by_name.search(p.read_text(errors="replace"))] == []


def test_a_copy_whose_links_were_lost_fails_to_build_and_says_why(source):
    (source / "harl" / "workloads").unlink()
    (source / "harl" / "workloads").write_text("../workloads")
    command = [sys.executable, "-m", "build", "--no-isolation", "--wheel"]
    done = subprocess.run(command, cwd=source, capture_output=True, text=True)
    assert done.returncode
    assert "harl/workloads must be a symbolic link" in done.stdout + done.stderr
