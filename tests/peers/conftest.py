import hashlib
import subprocess
import sys
import venv
from pathlib import Path

import pytest


@pytest.fixture
def python_with(cache):
    """Gives the interpreter of an environment that holds one of this folder's requirements files.

    The clients' dependencies conflict with each other's and with ours.
    """

    def python(name):
        requirements = Path(__file__).with_name(f"{name}.txt")
        key = hashlib.sha256(sys.version.encode() + requirements.read_bytes()).hexdigest()[:16]
        folder = cache.mkdir(f"peer-{name}-{key}")
        interpreter, complete = folder / "bin" / "python", folder / "complete"
        if not (complete.exists() and interpreter.exists()):
            venv.create(folder, clear=True, symlinks=True)
            # Most of what is installed is never imported, so compiling it would be time lost.
            pip = [sys.executable, "-m", "pip", "--python", interpreter, "install", "--no-compile"]
            subprocess.run([*pip, "--quiet", "--requirement", requirements], check=True)
            complete.touch()
        return str(interpreter)

    return python
