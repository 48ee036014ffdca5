"""Builds, tests and benchmarks the packages. `nox --list` shows the sessions."""

import functools
import re
import shutil
import tempfile
from pathlib import Path

import nox

TORCH = "torch==2.13.0"
PACKAGES = ["clipgrad", "opfuser", "fusedops", "tqtensor"]
MODEL_LIBRARIES = ["transformers~=5.27.1", "diffusers~=0.44.0", "peft~=0.22.0", "accelerate"]
TRITON = "triton>=3.6; sys_platform == 'linux'"
TRAINERS = ["pytorch-lightning~=2.6", "trl~=1.21.0"]
ROOT = Path(__file__).parent
# Python and requirements. The oldest are the lower bounds in the packages' pyproject.toml.
COMPAT = {
    "oldest": ("3.11", ["torch==2.11.0", "numba==0.62.0", "numpy==1.26.4"]),
    "newest": ("3.13", ["--upgrade", "torch", "numba", "numpy"]),
}

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "virtualenv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["tests", "integration", "lint"]

wheelhouse = functools.cache(tempfile.TemporaryDirectory)


def built(session, package):
    """The sdist, and the wheel made from it. They are built once a run."""
    folder = Path(wheelhouse().name, package)
    if not folder.exists():
        build = ["python", "-m", "build", "--no-isolation", "--outdir", folder]
        session.run_install(*build, ROOT / "packages" / package, silent=True)
    return [str(next(folder.glob(pattern))) for pattern in ("*.tar.gz", "*.whl")]


def install(session, packages, *requirements, pins=(TORCH,)):
    # Compiling all of torch to bytecode takes longer than compiling, once, the part that gets imported.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.install("--no-compile", *pins, "build", "hatchling", *requirements)
    wheels = [built(session, package)[1] for package in packages]
    session.install("--force-reinstall", "--no-deps", *wheels)  # the code changes, the version does not
    session.install("--no-compile", *pins, *wheels)


def pytest(session, *paths):
    # Two workers, with whole files each, since a file's tests share processes. Idle threads must not spin.
    workers = ["--numprocesses=2", "--dist=loadfile"]
    session.run("pytest", "-q", *workers, *paths, *session.posargs, env={"OMP_WAIT_POLICY": "PASSIVE"})


def test_requirements(package):
    return nox.project.dependency_groups(
        nox.project.load_toml(ROOT / "packages" / package / "pyproject.toml"), "test"
    )


@nox.session
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def tests(session, package):
    """Test one package's wheel, with none of the others installed."""
    install(session, [package], "pytest-xdist", *test_requirements(package))
    session.chdir(ROOT / "packages" / package)
    pytest(session)


@nox.session
def integration(session):
    """Test the four wheels together."""
    install(session, PACKAGES, "pytest", "pytest-xdist", TRITON, *TRAINERS, *MODEL_LIBRARIES)
    pytest(session, "tests-integration")
    # opfuser takes other paths when it finds fusedops.
    pytest(session, "packages/opfuser")


@nox.session
@nox.parametrize("python,pins", list(COMPAT.values()), ids=list(COMPAT))
def compat(session, pins):
    """Run every test on the oldest supported versions, and on the newest."""
    # torch brings its own Triton.
    libraries = ["safetensors", "tensordict", *TRAINERS, *MODEL_LIBRARIES]
    install(session, PACKAGES, "pytest", "pytest-xdist", *libraries, pins=pins)
    for folder in *(f"packages/{package}" for package in PACKAGES), "tests-integration":
        pytest(session, folder)


@nox.session
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def dist(session, package):
    """Try one package from its sdist, its wheel and git, and put the first two in dist/."""
    if session.run("git", "status", "--short", ROOT / "packages" / package, external=True, silent=True):
        session.error(f"packages/{package} has uncommitted files, which would go into the sdist")
    install(session, [package], "twine", "mypy~=2.5.0")
    files = built(session, package)
    session.run("twine", "check", "--strict", *files)
    readme = (ROOT / "packages" / package / "README.md").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as elsewhere, session.chdir(elsewhere):
        Path("example.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", readme, re.S)), "utf-8")
        for source in *files, f"git+{ROOT.as_uri()}#subdirectory=packages/{package}":
            session.install("--force-reinstall", "--no-deps", source)
            session.run("python", "example.py", silent=True)
        # An untyped package would fail at the import.
        session.run("mypy", "--strict", "--allow-untyped-calls", "example.py")
    shutil.copytree(Path(files[0]).parent, ROOT / "dist" / package, dirs_exist_ok=True)


@nox.session
def pretrained(session):
    """Download SmolLM2 and GPT-2, and compare generation and fine-tuning with and without `patch`."""
    install(session, ["fusedops"], "pytest", MODEL_LIBRARIES[0])
    session.run("pytest", "-q", "tests-integration/pretrained.py", *session.posargs)


@nox.session
def lint(session):
    """Run ruff on all code, and mypy on the source."""
    session.install("--no-compile", TORCH, "numpy", "ruff~=0.17.8", "mypy~=2.5.0")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy", *(f"packages/{package}/src" for package in PACKAGES))


@nox.session
def demo(session):
    """Train a small transformer with all four packages: nox -s demo -- [--steps N] [--ranks N] [FILE ...]"""
    install(session, PACKAGES)
    session.chdir(session.invoked_from)
    session.run("python", ROOT / "docs/examples/train.py", *session.posargs)


@nox.session(venv_backend="none")
def gpu(session):
    """Run the CUDA tests and benchmarks on the torch that you have: nox -s gpu -- [PART ...] [--dry-run]"""
    session.run("python", "tests-integration/gpu.py", *session.posargs)


@nox.session
def bench(session):
    """Time the packages against their rivals: nox -s bench -- [SUITE ...] [-k WORDS]"""
    install(session, PACKAGES, "tensordict", *MODEL_LIBRARIES)
    session.run("python", "tests-integration/benchmarks/run.py", *session.posargs)


@nox.session
def chart(session):
    """Draw docs/benchmarks.png from what `bench -- --json FILE` wrote: nox -s chart -- FILE ..."""
    session.install("--no-compile", TORCH, "matplotlib")
    session.run("python", "tests-integration/benchmarks/chart.py", *session.posargs)
