"""Telling the user of a GPU that could run the model."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from outrider.errors import size_text
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.runners.hardware.machine import gpu_device, nvidia_files
from outrider.runners.hardware.remembered import remembered

_HEADROOM = 1.2  # times the weights, for keys, values and a pass
_ASK_TORCH = {
    "cuda": "import torch; print(torch.cuda.get_device_properties(0).total_memory)",
    "mps": "import torch; print(torch.mps.is_available() * torch.mps.recommended_max_memory())",
}


def unused_gpu(model: Model, checkpoint: Checkpoint, root: Path = Path("/")) -> str | None:
    """Return a line that says how to use it, if there is one."""
    has_chosen = model.device or model.backend not in (None, "torch") or model.loaded is not None
    if has_chosen or checkpoint.gguf or not (device := gpu_device(root)):
        return None
    flags = f"--device {device}" + " without --weights" * (model.weights in ("q8", "q5", "q4"))
    if not ((torch := importlib.util.find_spec("torch")) and torch.origin):
        return f"This machine has a GPU. To use it, install outrider[torch] and give {flags}."
    install = torch.origin, Path(torch.origin).stat().st_mtime_ns
    setting = nvidia_files(root), install, os.environ.get("CUDA_VISIBLE_DEVICES")
    memory = remembered(model.cache, device, setting, lambda: _memory_of(device))
    if _HEADROOM * checkpoint.weights_size() > memory:
        return None
    name, size = checkpoint.short_name, size_text(memory)
    return f"{name} fits this machine's GPU, of {size}. To use it, give {flags}."


def _memory_of(device: str) -> int:
    """Return 0 if torch cannot use it. Another process asks, as torch is large and stays loaded."""
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        asked = [sys.executable, "-P", "-c", _ASK_TORCH[device]]
        return int(subprocess.run(asked, capture_output=True, timeout=60).stdout)
    return 0
