"""The session runtime and the built-in adapters."""

import os

# ONNX Runtime, which runs Silero and Piper, would otherwise report its use to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
