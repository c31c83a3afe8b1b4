"""Chooses devices and dtypes, copies inputs to a device, and classifies device errors."""

import traceback
from typing import Any

import torch
import transformers
from numpy.typing import NDArray

from stayline import StaylineError
from workers.adapters.voice.options import Precision

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def parse_devices(names: str | None) -> list[torch.device]:
    if names is None:
        return [torch.device("cuda" if torch.cuda.is_available() else "cpu")]
    devices = [torch.device(name.strip()) for name in names.split(",")]
    for device in devices:
        if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
            raise ValueError(f"there is no device {device}: torch finds {count} CUDA device(s)")
    return devices


def dtype_for(precision: Precision, device: torch.device, on_gpu: str) -> str:
    if precision != "auto":
        return precision
    return on_gpu if device.type == "cuda" else "float32"


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy an array to the device, without waiting for the work that the device has queued."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def check_device(device: torch.device) -> None:
    """Raise if an earlier error left the CUDA device unusable. The exception stops the engine."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    )


def as_failure(error: Exception) -> Exception:
    if is_out_of_memory(error):
        return StaylineError("out_of_memory", "The device is out of memory", retryable=True)
    # The traceback's frames would keep tensors alive.
    traceback.clear_frames(error.__traceback__)
    return error
