"""Judges tensors that a test already holds, by handing them to the executable."""

import fcntl
import json
import os
import signal
import subprocess
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from attncheck import _executable
from attncheck._declare import UsageError
from attncheck._tensor_files import write_safetensors

_BAD_USAGE = 2


class Expected(NamedTuple):
    """The fp64 result, and how far a right kernel's result may lie from it, element by element."""

    value: Any
    bound: Any


def _is_torch(tensor: Any) -> bool:
    return hasattr(tensor, "data_ptr")


def _text(value: Any) -> str:
    if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) == 1:
        return ",".join(map(_text, value))
    return str(value.item() if hasattr(value, "item") else value)


def option_word(name: str, value: Any) -> str:
    """An option as a word of --case. The executable knows the libraries' spellings."""
    is_dtype = name == "dtype" or name.endswith(".dtype")
    word = f"{name}={getattr(value, '__name__', value) if is_dtype else _text(value)}"
    if len(word.split()) != 1:
        raise UsageError(f"{word}: an option's value is one word")
    return word


def _execute(words: list[str], file: int) -> subprocess.CompletedProcess[bytes]:
    """Runs the executable with that file open. It is killed if this process ends first."""
    watched, held = os.pipe()
    with open(watched, "rb"), open(held, "wb") as lifeline:
        pipe = subprocess.PIPE
        with (
            subprocess.Popen(
                words, stdin=watched, stdout=pipe, stderr=pipe, pass_fds=[file]
            ) as child,
            lifeline,
        ):
            # When the last writer of a pipe is gone, Linux signals the owner of its reading end.
            fcntl.fcntl(watched, fcntl.F_SETOWN, child.pid)
            fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
            printed = child.communicate()
    return subprocess.CompletedProcess(words, child.returncode, *printed)


def _run(
    command: list[str], tensors: Mapping[str, Any], options: dict[str, Any]
) -> subprocess.CompletedProcess[bytes]:
    given = {n: x if _is_torch(x) else np.asarray(x) for n, x in tensors.items() if x is not None}
    packed = any(name.startswith("cu_seq") for name in given)
    if packed and options["layout"] == "bthd" and len(next(iter(given.values())).shape) == 3:
        options["layout"] = None  # packed tensors of three axes have one order
    flags = [f"--{name}={value}" for name in ("layout", "profile") if (value := options.pop(name))]
    case = " ".join(
        option_word(name, value) for name, value in options.items() if value is not None
    )
    flags += ["--strict", "--quiet", "--case", case]
    # A file in memory has no name, so it cannot be left behind.
    with open(os.memfd_create("attncheck-tensors"), "wb") as file:
        write_safetensors(file, given)
        path = f"/proc/self/fd/{file.fileno()}"
        ran = _execute([_executable.find(), *command, path, *flags], file.fileno())
    complaint = ran.stderr.decode(errors="replace").removeprefix("error: ").strip()
    if ran.returncode == _BAD_USAGE:
        raise UsageError(complaint)
    if ran.returncode < 0 or (ran.returncode != 0 and not ran.stdout):
        raise RuntimeError(f"attncheck ended with status {ran.returncode}: {complaint}")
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
    are not finite, a guess would pass it too, or `do` comes without a gradient. Raises UsageError
    for what cannot be judged.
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
    ran = _run(
        ["compare", "--op", op, "--name", "assert_close"],
        {**inputs, **outputs},
        {"layout": layout, "profile": profile, **options},
    )
    if ran.returncode != 0:
        raise AssertionError(ran.stdout.decode(errors="replace").rstrip())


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
    command = ["reference", "--op", op, "--dump", "-"]
    data = _run(command, inputs, {"layout": layout, "profile": profile, **options}).stdout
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
