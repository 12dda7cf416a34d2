"""The package as it is installed from a wheel and from a git URL, away from this checkout.

Its dependencies are borrowed from the running environment, so a test of its own checks that they are all declared.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import urllib.request
import venv
from pathlib import Path

import pytest
from fixtures import ROOT, photo_folder

JOB = """
import sys, packlake
assert packlake.__file__.startswith(sys.prefix), packlake.__file__
selection = packlake.open("lake").select("holdout(id, 1.0) AND score > 2")
loader = packlake.Loader(packlake.Dataset(selection, batch_size=2, size=packlake.Buckets(32)))
print(sorted(name for batch in loader for name in batch["id"]))
"""
# Used where they are installed, and never required.
OPTIONAL = {"botocore"}
PROVIDERS = {"PIL": "pillow", "PyNvVideoCodec": "pynvvideocodec"}


def run(*command, cwd):
    surroundings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=surroundings, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_project(folder):
    shutil.copytree(ROOT / "packlake", folder / "packlake", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(project):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=project)  # by way of the source distribution
    return next(project.glob("dist/*.whl"))


def git_url(project):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run(*git, *command, cwd=project)
    return f"git+{project.as_uri()}"


def install(what, folder):
    """A new environment's folder of scripts, and its folder of packages."""
    venv.create(folder)
    paths = {name: Path(sysconfig.get_path(name, "venv", {"base": folder})) for name in ("scripts", "purelib")}
    (paths["purelib"] / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile")
    run(paths["scripts"] / "python", "-m", "pip", "install", *options, what, cwd=folder)
    return paths["scripts"], paths["purelib"]


def files(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}


@pytest.mark.parametrize("make", [wheel, git_url])
def test_installed_elsewhere_it_runs_the_main_job_and_the_viewer(tmp_path, make):
    scripts, packages = install(make(copy_of_project(tmp_path / "project")), tmp_path / "environment")
    assert files(packages / "packlake") == files(ROOT / "packlake")
    run(scripts / "packlake", "ingest", "lake", photo_folder(tmp_path / "photos", 4), cwd=tmp_path)
    assert run(scripts / "python", "-c", JOB, cwd=tmp_path) == "['photos/002.jpg', 'photos/003.jpg']\n"
    command = [scripts / "packlake", "view", "lake", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, stdout=subprocess.PIPE) as viewer:
        try:
            address = re.search(r"http://\S+", viewer.stdout.readline().decode())[0]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as page:
                assert b"<title>" in page.read()
        finally:
            viewer.terminate()


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"] + extras}
    imported = set()
    for path in (ROOT / "packlake").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {name.partition(".")[0] for name in names}
    needed = imported - sys.stdlib_module_names - OPTIONAL - {"packlake"}
    assert {PROVIDERS.get(name, name.replace("_", "-")) for name in needed} <= declared
