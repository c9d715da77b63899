"""Turns tensors into files that the executable reads by itself.

The executable carries a copy of this file and runs it on .pt and .npz archives, so it imports
nothing of the package, and nothing outside the standard library unless a .pt file needs PyTorch.
"""

import ctypes
import json
import pickle
import shutil
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_TYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int16": "I16",
    "uint16": "U16",
    "float8_e4m3fn": "F8_E4M3",
    "bool": "BOOL",
    "int32": "I32",
    "int64": "I64",
}


def _data(tensor: Any) -> bytes:
    """The elements of a PyTorch tensor or a NumPy array, in C order."""
    if not hasattr(tensor, "data_ptr"):
        return bytes((tensor.byteswap() if tensor.dtype.byteorder == ">" else tensor).tobytes())
    dense = tensor.detach().cpu().resolve_neg().contiguous()
    size = dense.numel() * dense.element_size()
    return bytes((ctypes.c_char * size).from_address(dense.data_ptr())) if size else b""


def write_safetensors(path: Path, tensors: Mapping[str, Any]) -> None:
    """Of anything but the types above, only the name and the type are kept."""
    header, chunks, end = {}, [], 0
    for name, tensor in tensors.items():
        dtype = getattr(tensor, "dtype", type(tensor).__name__)
        kind = getattr(dtype, "name", str(dtype)).removeprefix("torch.")
        chunks.append(_data(tensor) if kind in _TYPES else b"")
        header[name] = {
            "dtype": _TYPES.get(kind, kind),
            "shape": list(getattr(tensor, "shape", ())),
            "data_offsets": [end, end := end + len(chunks[-1])],
        }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, *chunks])


def _leaves(name: str, saved: Any) -> Iterator[tuple[str, Any]]:
    """Nested dictionaries and lists give dotted names."""
    if isinstance(saved, Mapping | list | tuple):
        for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _leaves(f"{name}.{key}" if name else str(key), value)
    elif saved is not None:
        yield name, saved


def _require_room(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"it is too large: it unpacks to {size / 2**30:.1f} GiB, "
            f"and this machine can take {limit / 2**30:.1f}"
        )


def _unpack_pt(path: Path, folder: Path, limit: int) -> None:
    import torch

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            "it is damaged, or holds objects that only running its code could load: "
            "save a plain dictionary of tensors"
        ) from None
    tensors = dict(_leaves(path.stem if torch.is_tensor(saved) else "", saved))
    # A broadcast view takes little room in the file, and all of its size here.
    _require_room(sum(getattr(tensor, "nbytes", 0) for tensor in tensors.values()), limit)
    write_safetensors(folder / "tensors.safetensors", tensors)


def _unpack(path: Path, folder: Path, limit: int) -> None:
    with zipfile.ZipFile(path) as archive:
        _require_room(sum(member.file_size for member in archive.infolist()), limit)
        if path.suffix.lower() != ".npz":
            return _unpack_pt(path, folder, limit)
        archive.extractall(folder)


if __name__ == "__main__":
    try:
        room = min(int(sys.argv[3]), shutil.disk_usage(sys.argv[2]).free)
        _unpack(Path(sys.argv[1]), Path(sys.argv[2]), room)
    except ImportError as error:
        print(f"reading it needs PyTorch, and {sys.executable} says: {error}")
        sys.exit(3)
    except zipfile.BadZipFile as error:
        print(
            f"it is truncated, or no zip archive as NumPy and PyTorch 1.6 or newer write: {error}"
        )
        sys.exit(2)
    except Exception as error:
        print(str(error) or "the file is truncated")
        sys.exit(2)
