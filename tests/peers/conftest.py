import fcntl
import hashlib
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def python_with(cache):
    """Returns the interpreter of a virtualenv built from a requirements file in this folder.

    Each file needs its own, because the clients' dependencies conflict with each other and ours.
    """

    def python(name):
        requirements = Path(__file__).with_name(f"{name}.txt")
        inputs = sys.version + requirements.read_text() + (ROOT / "pyproject.toml").read_text()
        key = hashlib.sha256(inputs.encode()).hexdigest()[:16]
        folder = cache.mkdir(f"peer-{name}-{key}")
        interpreter, complete = folder / "bin" / "python", folder / "complete"
        # Two test processes may need the same virtualenv.
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if complete.exists() and interpreter.exists():
                return str(interpreter)
            venv.create(folder, clear=True, symlinks=True)
            # uv takes seconds for these, where pip takes most of a minute.
            pip = [sys.executable, "-m", "uv", "pip", "install", "--python", interpreter]
            subprocess.run([*pip, "--quiet", "--requirement", requirements], check=True, cwd=ROOT)
            complete.touch()
        return str(interpreter)

    return python


@pytest.fixture
def node_apps():
    """The folder of the JavaScript apps, with the packages that its lock file names."""
    if shutil.which("npm") is None:
        pytest.skip("npm is not installed")
    folder = Path(__file__).with_name("node")
    lock, installed = folder / "package-lock.json", folder / "node_modules" / ".package-lock.json"
    if not installed.exists() or installed.stat().st_mtime < lock.stat().st_mtime:
        subprocess.run(
            ["npm", "ci", "--ignore-scripts", "--loglevel=error"], cwd=folder, check=True
        )
    return folder


@pytest.fixture
def vllm_omni(cache):
    """A folder that holds vLLM-Omni's package, without its dependencies."""
    requirements = Path(__file__).with_name("vllm_omni.txt")
    folder = cache.mkdir(f"peer-omni-{hashlib.sha256(requirements.read_bytes()).hexdigest()[:16]}")
    if not (complete := folder / "complete").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps"]
        subprocess.run([*pip, "--upgrade", "--target", folder, "-r", requirements], check=True)
        complete.touch()
    return folder
