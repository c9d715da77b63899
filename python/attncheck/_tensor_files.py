"""Turns tensors into files that the executable reads by itself.

The executable carries a copy of this file and runs it on .pt and .npz archives, and on .npy files
of text or objects. So it imports nothing of the package, and nothing outside the standard library
unless a .pt file needs PyTorch.
"""

import ast
import ctypes
import json
import math
import pickle
import re
import socket
import struct
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

_TYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int16": "I16",
    "uint16": "U16",
    "int8": "I8",
    "uint8": "U8",
    "float8_e4m3fn": "F8_E4M3",
    "bool": "BOOL",
    "int32": "I32",
    "int64": "I64",
}
# NumPy's codes of numbers, such as f4, with those of the module struct.
_NUMBERS = {
    f"{kind}{struct.calcsize(code)}": code
    for kind, codes in [("b", "?"), ("i", "bhiq"), ("u", "BHIQ"), ("f", "efd")]
    for code in codes
}
_LONGEST_VALUE = 1000  # characters that are kept of what is no tensor; no option is longer
_LONGEST_HEADER = 10_000  # bytes of a .npy file's; NumPy reads no more either
_PIECE = 1 << 24  # bytes that are copied at a time


class _Entry(NamedTuple):
    """Of a safetensors file. The data of the type NPY is a whole .npy file."""

    dtype: str
    shape: list[int]
    size: int
    pieces: Callable[[], Iterable[bytes]]


def _data(tensor: Any) -> bytes:
    """The elements of a PyTorch tensor or a NumPy array, in C order."""
    if not hasattr(tensor, "data_ptr"):
        return bytes((tensor.byteswap() if tensor.dtype.byteorder == ">" else tensor).tobytes())
    dense = tensor.detach().cpu().resolve_neg().contiguous()
    size = dense.numel() * dense.element_size()
    return bytes((ctypes.c_char * size).from_address(dense.data_ptr())) if size else b""


def _entry(tensor: Any) -> _Entry:
    """Of anything but the types above, only the type and the shape are kept."""
    if isinstance(tensor, _Entry):
        return tensor
    kind = getattr(tensor.dtype, "name", str(tensor.dtype)).removeprefix("torch.")
    shape = list(tensor.shape)
    if kind not in _TYPES:
        return _Entry(kind, shape, 0, list)
    width = tensor.element_size() if hasattr(tensor, "data_ptr") else tensor.itemsize
    return _Entry(_TYPES[kind], shape, math.prod(shape) * width, lambda: [_data(tensor)])


def write_safetensors(
    file: IO[bytes], tensors: Mapping[str, Any], values: Mapping[str, str] | None = None
) -> None:
    entries = {name: _entry(tensor) for name, tensor in tensors.items()}
    header: dict[str, Any] = {"__metadata__": values}
    end = 0
    for name, (dtype, shape, size, _) in entries.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    file.writelines([len(text).to_bytes(8, "little"), text])
    for entry in entries.values():
        file.writelines(entry.pieces())
    file.flush()


def _items(descr: str, data: bytes) -> list[Any]:
    """The numbers or the strings in the data of a NumPy array."""
    order, code = ">" if descr[0] == ">" else "<", descr[1:]
    if code in _NUMBERS:
        return [x for (x,) in struct.iter_unpack(order + _NUMBERS[code], data)]
    if code[0] not in "US":
        return [f"NumPy's {descr}"]
    encoding = "latin-1" if code[0] == "S" else "utf-32-be" if order == ">" else "utf-32-le"
    text, width = data.decode(encoding), max(int(code[1:]), 1)
    return [text[i : i + width].rstrip("\0") for i in range(0, len(text), width)]


def _array(descr: str, fortran_order: bool, shape: tuple[int, ...], data: Any) -> Any:
    """A NumPy array of numbers as an entry, and one of text or objects as Python's values."""
    if descr[1] in "USO":
        items = data if descr[1] == "O" else _items(descr, data)
        return items[0] if not shape and items else items
    header = repr({"descr": descr, "fortran_order": fortran_order, "shape": shape}).encode()
    pieces = [b"\x93NUMPY\1\0", len(header).to_bytes(2, "little"), header, data]
    return _Entry("NPY", [], sum(map(len, pieces)), lambda: pieces)


# These stand in for NumPy's classes while a pickle is read. They only keep what they are given.
class _DType:
    def __init__(self, code: str, *_: object) -> None:
        self.descr = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.descr = state[1] + self.descr

    def __repr__(self) -> str:
        return {"f2": "fp16", "f4": "fp32"}.get(self.descr[1:], self.descr)


class _Array:
    def __init__(self, *_: object) -> None:
        self.value: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran_order, data = state
        self.value = _array(dtype.descr, fortran_order, shape, data)


class _Scalar:
    def __new__(cls, dtype: _DType, data: bytes = b"") -> Any:
        return next(iter(_items(dtype.descr, data)), "")


_STAND_INS = {
    (module, name): type(name, (base,), {"__module__": module})
    for core in ("numpy.core.multiarray", "numpy._core.multiarray")  # of NumPy 1 and 2
    for module, name, base in [
        ("numpy", "dtype", _DType),
        ("numpy", "ndarray", _Array),
        (core, "_reconstruct", _Array),
        (core, "scalar", _Scalar),
    ]
}


def _needs_code(what: str) -> ValueError:
    return ValueError(
        f"it holds {what}, which only running its code could load: "
        "save a plain dictionary of tensors, numbers and strings"
    )


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _STAND_INS:
            raise _needs_code(f"{module}.{name}")
        return _STAND_INS[module, name]


def _leaves(name: str, saved: Any) -> Iterator[tuple[str, Any]]:
    """Nested dictionaries and lists give dotted names, but a list of plain values stays whole."""
    listed = isinstance(saved, list | tuple) and not isinstance(saved, _Entry)
    if isinstance(saved, _Array):
        yield from _leaves(name, saved.value)
    elif listed and name and saved and all(type(x) is int and abs(x) < 2**63 for x in saved):
        yield name, _array("<i8", False, (len(saved),), struct.pack(f"<{len(saved)}q", *saved))
    elif listed and all(isinstance(x, int | float | str | None) for x in saved):
        yield name, saved
    elif listed or isinstance(saved, Mapping):
        for key, value in enumerate(saved) if listed else saved.items():
            yield from _leaves(f"{name}.{key}" if name else str(key), value)
    elif saved is not None:
        yield name, saved


def _require_room(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"it is too large: it unpacks to {size / 2**30:.3g} GiB, "
            f"and half of this machine's memory is {limit / 2**30:.3g} GiB"
        )


def _load_pt(path: Path) -> Any:
    import torch

    # Before version 2.4, PyTorch takes no further classes.
    getattr(torch.serialization, "add_safe_globals", list)(list(_STAND_INS.values()))
    try:
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise _needs_code(named[1]) from None
        raise ValueError(
            "PyTorch cannot load it with weights_only: it is damaged, "
            "or was saved with a pickle_protocol of its own"
        ) from None


def _load_npy(opener: Callable[[], IO[bytes]], size: int) -> Any:
    """Numbers are not read until they are copied."""

    def pieces() -> Iterator[bytes]:
        with opener() as file:
            yield from iter(partial(file.read, _PIECE), b"")

    with opener() as file:
        magic = file.read(8)
        if not magic.startswith(b"\x93NUMPY"):
            return "a file that is no .npy"
        length = int.from_bytes(file.read(2 if magic[6] == 1 else 4), "little")
        header = ast.literal_eval(file.read(min(length, _LONGEST_HEADER)).decode())
        kind = header["descr"][1:2]
        if kind == "O":
            return _Unpickler(file).load()
        if kind in ("U", "S"):
            return _array(**header, data=file.read())
    return _Entry("NPY", [], size, pieces)


def _load(path: Path, limit: int) -> Any:
    with path.open("rb") as file:
        if file.read(6) == b"\x93NUMPY":
            return _load_npy(lambda: path.open("rb"), path.stat().st_size)
    archive = zipfile.ZipFile(path)
    members = [member for member in archive.infolist() if not member.is_dir()]
    _require_room(sum(member.file_size for member in members), limit)
    if any(member.filename.endswith("/data.pkl") for member in members):
        return _load_pt(path)
    return {
        x.filename.removesuffix(".npy"): _load_npy(partial(archive.open, x), x.file_size)
        for x in members
    }


def _unpack(path: Path, out: IO[bytes], limit: int) -> None:
    tensors: dict[str, _Entry] = {}
    values: dict[str, str] = {}
    for name, leaf in _leaves("", _load(path, limit)):
        name = name or path.stem
        if name in tensors or name in values:
            raise ValueError(f"two of its entries have the name {name}")
        if isinstance(leaf, _Entry) or hasattr(leaf, "data_ptr"):
            tensors[name] = _entry(leaf)
        else:
            values[name] = str(leaf)[:_LONGEST_VALUE]
    # A broadcast view takes little room in the file, and all of its size here.
    _require_room(sum(entry.size for entry in tensors.values()), limit)
    write_safetensors(out, tensors, values)


if __name__ == "__main__":
    try:
        # The executable sends the file to write over the standard input.
        (descriptor,) = socket.recv_fds(socket.socket(fileno=0), 1, 1)[1]
        with open(descriptor, "wb") as unpacked:
            _unpack(Path(sys.argv[1]), unpacked, int(sys.argv[2]))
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
