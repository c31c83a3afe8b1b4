"""Imports a user's Python file, and describes an exception from it in one line."""

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from stayline import StaylineError


def import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise StaylineError("invalid_adapter", f"There is no file {path}")
    # The prefix keeps the file's name from colliding with another module.
    spec = importlib.util.spec_from_file_location(f"stayline_adapter_{path.stem}", path.resolve())
    if spec is None or spec.loader is None:
        raise StaylineError("invalid_adapter", f"{path} must be a Python file, ending in .py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except StaylineError:
        raise
    except (Exception, SystemExit) as error:
        raise StaylineError("invalid_adapter", f"Cannot import {path}: {describe(error)}") from None
    return module


def describe(error: BaseException) -> str:
    """Format an exception from user code as one line, with the file and line that raised it."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith("<")
    ]
    if isinstance(error, SyntaxError) or len(frames) < 2:
        return text
    return f"{text} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"
