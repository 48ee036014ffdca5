"""Batches on disk."""

import os
import shutil
import stat
import sys
from pathlib import Path
from typing import Any

import torch

from ._format import FormatError
from ._packed import as_packed, unpack
from ._views import tensor_over


def save(batch: object, path: str | os.PathLike[str]) -> None:
    """Write a batch or a `Packed` as a safetensors file. Readers see the old file or the whole new one.

    A pipe or a device is written into, and stays what it is.
    """
    data = as_packed(batch).buffer.cpu().numpy().data
    given, target = Path(path), Path(path).resolve()
    try:
        # A link such as /dev/fd/3 can also lead to a file that has no name to replace.
        if given.exists() and not target.is_file():
            given.write_bytes(data)
        else:
            _replace(target, data)
    except OSError as error:
        reason = error.strerror
        if sys.platform == "win32" and isinstance(error, PermissionError) and error.filename2:
            reason = (
                f"{reason} (Windows replaces no file that is read-only, open or viewed by loaded tensors)"
            )
        raise OSError(error.errno, reason, os.fspath(path)) from None


def _replace(target: Path, data: memoryview) -> None:
    partial = target.with_name(f".{target.name[:32]}.{os.urandom(8).hex()}.partial")
    # On Windows a mode is only "read-only", which forbids the cleanup below.
    keeps_mode = sys.platform != "win32" and target.exists()
    mode = 0o600 if keeps_mode else 0o666  # Whoever opened it before it had the target's mode could read on.
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if keeps_mode:
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Any:
    """Map a file and return its batch, or a flat dict if it is an ordinary safetensors file.

    Bytes are read when they are first used. Writing to the tensors does not change the file. A pipe is
    read to its end.

    Raises:
        FormatError: If the file is truncated, corrupt or from a newer release.
    """
    try:
        return unpack(_contents(path))
    except FormatError as error:
        raise FormatError(f"{os.fspath(path)}: {error}") from None


def _contents(path: str | os.PathLike[str]) -> torch.Tensor | bytes:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISFIFO(status.st_mode):
            return file.read()
        # Mapping the open file and not its name keeps a concurrent save from swapping it meanwhile.
        opened = f"/dev/fd/{file.fileno()}"
        name = opened if os.path.exists(opened) else os.fspath(path)
        # Unlike Python's mmap, this holds no descriptor afterwards.
        buffer = torch.from_file(name, shared=False, size=status.st_size, dtype=torch.uint8, device="cpu")
    return tensor_over(buffer.numpy())  # That storage claims a descriptor, and cannot be sent.
