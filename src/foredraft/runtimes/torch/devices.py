"""The devices that this torch can reach, and their free memory."""

import torch

from foredraft.core.errors import InputError, ModelError, shown

_CURES = {
    "cuda": "Check the NVIDIA driver with nvidia-smi, and install a CUDA build of torch: "
    "pip install --force-reinstall torch (see https://pytorch.org/get-started).",
    "mps": "It needs a Mac with Apple silicon, and torch for arm64: pip install torch.",
}


def find_device(name: str | None) -> torch.device:
    """Without a name, the accelerator if there is one."""
    if name is None:
        usable = (kind for kind in ("cuda", "mps") if _count(kind))
        return torch.device(next(usable, "cpu"))
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"device cannot be {shown(name)}. Use cpu, cuda, mps, or a numbered one such as cuda:1."
        ) from error
    if not (count := _count(device.type)):
        cure = _CURES.get(device.type, "Install a build of torch for it.")
        raise ModelError(
            f"torch {torch.__version__} finds no {device.type} device. {cure} Or set device to cpu."
        )
    if (device.index or 0) >= count:
        raise ModelError(f"There is no {device}. Use a number from 0 to {count - 1}.")
    return device


def free_bytes(device: torch.device) -> int | None:
    """None where the device has no memory of its own, or does not report it."""
    if device.type != "cuda":
        return None
    held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + held


def synchronize(device: torch.device) -> None:
    """A device works asynchronously, so a pass has taken its time only when this returns."""
    torch.accelerator.synchronize(device)


def _count(kind: str) -> int:
    backend = getattr(torch, kind, None)
    usable = hasattr(backend, "is_available") and hasattr(backend, "device_count")
    return int(backend.device_count()) if backend and usable and backend.is_available() else 0
