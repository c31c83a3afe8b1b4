"""Prepares the code of other systems under `build/bench`, once, for all later runs."""

import hashlib
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from stayline import StaylineError

ROOT = Path(__file__).parents[1]
RELEASE = "c5a3d97"

_CACHE = ROOT / "build" / "bench"


def released_source() -> Path:
    """Return a folder with the release's source, from the project's git history."""
    folder = _CACHE / f"release-{RELEASE}"
    if not folder.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
            archive, source = Path(scratch, "release.tar"), Path(scratch, "source")
            source.mkdir()
            _run(f"read release {RELEASE} from git", "git", "archive", "-o", archive, RELEASE)
            _run(f"unpack release {RELEASE}", "tar", "-xf", archive, "-C", source)
            source.rename(folder)
    return folder


def pipecat_python() -> Path:
    """Return the interpreter of a virtualenv with Pipecat, whose dependencies differ from ours."""
    return python_with(ROOT / "bench" / "baselines" / "pipecat.txt")


def python_with(requirements: Path) -> Path:
    """Return the interpreter of a virtualenv that has these requirements."""
    key = hashlib.sha256(sys.version.encode() + requirements.read_bytes()).hexdigest()[:16]
    folder = _CACHE / f"{requirements.stem}-{key}"
    python, complete = folder / "bin" / "python", folder / "complete"
    if not (complete.exists() and python.exists()):
        venv.create(folder, clear=True, symlinks=True)
        pip = (sys.executable, "-m", "pip", "--python", python, "install", "--no-compile")
        _run(f"install {requirements.name}", *pip, "--quiet", "--requirement", requirements)
        complete.touch()
    return python


def _run(purpose: str, *command: str | Path) -> None:
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        raise StaylineError("did_not_start", f"Cannot {purpose}: {result.stderr.strip()[-500:]}")
