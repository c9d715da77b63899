"""Runs one shard of a `verify` on this machine, and packs what it wrote."""

from __future__ import annotations

import json
import signal
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from attncheck import _executable
from attncheck._scratch import Scratch, python_environment

SHARD_FILES = ("run.json", "results.jsonl")


@dataclass(frozen=True)
class Shard:
    """What came of one shard. `status` is None where the executable gave none."""

    number: int
    status: int | None
    printed: str
    files: dict[str, bytes] = field(default_factory=dict)  # each compressed with zlib
    refusal: str | None = None  # of its first case, if none was checked

    @property
    def complaint(self) -> str:
        return self.refusal or self.printed.rpartition("error: ")[2]

    @property
    def broke_off(self) -> bool:
        """It did not start, or an error ended it before any case had failed."""
        if "run.json" not in self.files:
            return True
        kernels = json.loads(zlib.decompress(self.files["run.json"]))["kernels"]
        return self.status != 1 and any(kernel["verdict"] == "unfinished" for kernel in kernels)


class RunnerKilled(Exception):
    """The executable died of a signal, as when its node ran out of memory."""


def _refusal_of_all(results: bytes) -> str | None:
    cases = [json.loads(line) for line in results.splitlines()]
    if cases and all(case["outcome"] in ("unsupported", "out_of_memory") for case in cases):
        return f"no case was checked: {cases[0]['reason']}".splitlines()[0]
    return None


def run_shard(
    words: Sequence[str],
    number: int,
    folder: str | None,
    path: list[str],
    environment: dict[str, str],
) -> Shard:
    """The runner dies with the task, so that a lost attempt does not keep the GPU."""
    with Scratch() as scratch:
        done = scratch.run(
            [_executable.find(), "verify", f"--out={scratch.folder}", *words],
            python_environment([*path, *sys.path]) | environment,
            cwd=folder,
        )
        if done.returncode < 0:
            raise RunnerKilled(signal.strsignal(-done.returncode))
        kept = filter(Path.exists, [scratch.folder / name for name in SHARD_FILES])
        files = {file.name: file.read_bytes() for file in kept}
    refusal = _refusal_of_all(files.get("results.jsonl", b"")) if done.returncode == 3 else None
    packed = {name: zlib.compress(data) for name, data in files.items()}
    return Shard(number, done.returncode, done.stderr.strip(), packed, refusal)
