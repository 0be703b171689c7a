"""Named tensors in a safetensors file, with a checksum. They are never held twice in memory."""

import zlib

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.storage.storage import Location

Weights = dict[str, torch.Tensor]


def write_tensors(file: Location, tensors: Weights) -> str:
    """Returns the checksum."""
    tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    checksum = _checksum(tensors)
    with file.writing_on_disk() as path:
        try:
            safetensors.torch.save_file(tensors, path, {"crc32": checksum})
        except SafetensorError as error:
            raise Interrupted(f"cannot write {file}: {str(error).rpartition(': ')[2]}") from error
    return checksum


def read_tensors(file: Location, checksum: str | None = None) -> Weights:
    """The tensors own their memory. `checksum` is what `write_tensors` returned, if the caller kept it."""
    if not file.exists():
        raise DistRecError(f"{file}: no such file")
    try:
        # A mapped file changes the tensors if it is overwritten, and raises SIGBUS if it is cut short.
        with file.on_disk() as path, safe_open(path, "pt", backend="pread") as stored:
            tensors = {name: stored.get_tensor(name) for name in stored.offset_keys()}
            notes = stored.metadata() or {}
    except (SafetensorError, FileNotFoundError) as error:
        raise DistRecError(f"cannot read {file}: {error}") from error
    if notes.get("crc32") != _checksum(tensors):
        raise DistRecError(f"cannot read {file}: its content does not match its checksum")
    if checksum not in (None, notes["crc32"]):
        raise DistRecError(f"cannot read {file}: it is not the file that its manifest lists")
    return tensors


def _checksum(tensors: Weights) -> str:
    checksum = 0
    for name, value in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{value.dtype}{list(value.shape)}".encode(), checksum)
        if value.numel():
            checksum = zlib.crc32(value.flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
