"""Judges tensors that a test already holds, by handing them to the executable."""

import json
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attncheck import _executable
from attncheck._binding import _ALIASES, _TRUE_MEANS, TUPLES
from attncheck._declare import UsageError
from attncheck._pt import write_safetensors

_BAD_USAGE = 2


class Expected(NamedTuple):
    """The fp64 result, and how far a right kernel's result may lie from it, element by element."""

    value: Any
    bound: Any


def _is_torch(tensor: Any) -> bool:
    return hasattr(tensor, "data_ptr")


def _word(name: str, value: Any) -> str:
    """An option as a word of a case line."""
    true_means = _TRUE_MEANS.get(name, "bottom_right")
    name = next((key for key, aliases in _ALIASES.items() if name in aliases), name)
    if name == "dtype" or name.endswith(".dtype"):
        value = getattr(value, "__name__", value)
    elif hasattr(value, "item"):
        value = value.item()
    if name == "causal" and isinstance(value, int):
        value = true_means if value else "none"
    elif isinstance(value, bool):
        value = "yes" if value else "no"
    elif isinstance(value, (list, tuple)):
        value = "/".join(map(str, value))
    word = f"{name}={value}"
    if len(word.split()) != 1:
        raise UsageError(f"{word}: an option's value is one word")
    return word


def _run(
    command: list[str], folder: str, tensors: Mapping[str, Any], options: dict[str, Any]
) -> subprocess.CompletedProcess[str]:
    path = Path(folder, "tensors.safetensors")
    given = {name: x for name, x in tensors.items() if x is not None}
    write_safetensors(
        path, {name: x if _is_torch(x) else np.asarray(x) for name, x in given.items()}
    )
    packed = any(name.startswith("cu_seqlens") for name in given)
    if packed and options["layout"] == "bthd" and len(next(iter(given.values())).shape) == 3:
        options["layout"] = None  # packed tensors of three axes have one order
    options = {name: x for name, x in options.items() if not name.startswith("max_seqlen")}
    flags = [f"--{name}={value}" for name in ("layout", "profile") if (value := options.pop(name))]
    for name in TUPLES.keys() & options.keys():
        widths = options.pop(name) or (None, None)
        if not isinstance(widths, (list, tuple)) or len(widths) != len(TUPLES[name]):
            raise UsageError(f"{name} is a pair: {', '.join(TUPLES[name])}")
        options.update(zip(TUPLES[name], widths, strict=True))
    case = " ".join(_word(name, value) for name, value in options.items() if value is not None)
    ran = subprocess.run(
        [_executable.find(), *command, str(path), "--strict", "--quiet", "--case", case, *flags],
        capture_output=True,
        text=True,
        check=False,
    )
    if ran.returncode == _BAD_USAGE:
        raise UsageError(ran.stderr.removeprefix("error: ").strip())
    if ran.returncode != 0 and not ran.stdout:
        raise RuntimeError(f"attncheck ended with status {ran.returncode}: {ran.stderr.strip()}")
    return ran


def assert_close(
    op: str,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    *,
    layout: str = "bthd",
    profile: str | None = None,
    **options: Any,
) -> None:
    """Asserts that every output is as near to the fp64 result as rounding allows.

    Tensors are PyTorch's, JAX's or NumPy's, on any device, under their usual names. Gradients go
    into `outputs`, and the upstream gradient `do` into `inputs`. `options` are keys of a case line;
    `causal=True` is aligned bottom-right, and PyTorch's `is_causal=True` top-left.

    Raises AssertionError for a wrong output, and for a comparison that proves nothing: its inputs
    are not finite, or a guess would pass it too. Raises UsageError for what cannot be judged.
    """
    __tracebackhide__ = True  # for pytest
    if not (isinstance(inputs, Mapping) and isinstance(outputs, Mapping)):
        raise UsageError('tensors go by name, as in {"q": q, "k": k, "v": v}, {"o": o}')
    if absent := [name for name, x in outputs.items() if x is None]:
        raise UsageError(f"there is no output to judge for {', '.join(absent)}: it is None")
    if not outputs:
        raise UsageError("there is no output to judge")
    if both := sorted(inputs.keys() & outputs.keys()):
        raise UsageError(f"{', '.join(both)} is among both the inputs and the outputs")
    with tempfile.TemporaryDirectory() as folder:
        ran = _run(
            ["compare", "--op", op, "--name", "assert_close"],
            folder,
            {**inputs, **outputs},
            {"layout": layout, "profile": profile, **options},
        )
    if ran.returncode != 0:
        raise AssertionError(ran.stdout.rstrip())


def reference(
    op: str,
    inputs: Mapping[str, Any],
    *,
    layout: str = "bthd",
    profile: str | None = None,
    **options: Any,
) -> dict[str, Expected]:
    """The value and bound of each output, and of each gradient if `inputs` holds `do`.

    Arguments are those of `assert_close`. The results are fp64, on the CPU and in `layout`, except
    that an LSE has its heads before its tokens. They are PyTorch tensors if the inputs are, else
    NumPy arrays.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "reference.safetensors")
        command = ["reference", "--op", op, "--dump", str(path)]
        _run(command, folder, inputs, {"layout": layout, "profile": profile, **options})
        data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])

    def read(name: str) -> Any:
        begin, end = header[name]["data_offsets"]
        flat = np.frombuffer(data, "<f8", (end - begin) // 8, start + begin)
        array = flat.reshape(header[name]["shape"]).copy()
        if not any(map(_is_torch, inputs.values())):
            return array
        import torch

        return torch.from_numpy(array)

    names = [name.removesuffix(".want") for name in header if name.endswith(".want")]
    return {name: Expected(read(f"{name}.want"), read(f"{name}.bound")) for name in names}
