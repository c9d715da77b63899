"""Runs the shards of one `verify` as Ray tasks, and brings their files back."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attncheck import _executable
from attncheck._declare import Unavailable

SHARD_FILES = ("run.json", "results.jsonl")
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Needs:
    """Where the shards run, and what each gets. None stands for the default."""

    address: str | None = None
    cpus: int | None = None
    gpus: float | None = None
    retries: int = 3
    device: str = "auto"


@dataclass(frozen=True)
class Shard:
    """What came of one shard. `status` is None where every attempt was lost."""

    number: int
    status: int | None
    printed: str
    files: dict[str, bytes] = field(default_factory=dict)  # each compressed with zlib


class RunnerKilled(Exception):
    """The executable died of a signal, as when its node ran out of memory."""


def _run_shard(words: Sequence[str], number: int, folder: str | None, path: list[str]) -> Shard:
    """The task. Its runner dies with it, so that a lost attempt does not keep the GPU."""
    prctl = ctypes.CDLL(None).prctl
    path = [*path, *sys.path]
    with tempfile.TemporaryDirectory(prefix="attncheck-") as out:
        done = subprocess.run(
            [_executable.find(), "verify", f"--out={out}", *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            cwd=folder,
            env=os.environ
            | {"ATTNCHECK_PYTHON": sys.executable, "PYTHONPATH": os.pathsep.join(path)},
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        if done.returncode < 0:
            raise RunnerKilled(signal.strsignal(-done.returncode))
        kept = filter(Path.exists, [Path(out, name) for name in SHARD_FILES])
        files = {file.name: zlib.compress(file.read_bytes()) for file in kept}
    return Shard(number, done.returncode, done.stderr.strip(), files)


@contextlib.contextmanager
def _joined(address: str | None) -> Iterator[Any]:
    try:
        ray = importlib.import_module("ray")
    except ModuleNotFoundError as error:
        raise Unavailable("a campaign needs Ray: pip install 'attncheck[ray]'") from error
    if ray.is_initialized():
        yield ray
        return
    try:
        ray.init(address=address or "auto", logging_level="error", log_to_driver=False)
    except ConnectionError as error:
        advice = "" if address else "; start one with `ray start --head`, or give an address"
        raise Unavailable(f"cannot join a Ray cluster{advice}. Ray says: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def share_of(nodes: Sequence[dict[str, float]], needs: Needs) -> tuple[int, float]:
    """The cores and GPUs of one task. By default: a GPU, and its part of the cores."""
    gpus = needs.gpus
    if gpus is None:
        any_gpu = any(node.get("GPU") for node in nodes)
        gpus = int(needs.device == "cuda" or (needs.device == "auto" and any_gpu))
    fitting = [n for n in nodes if n.get("GPU", 0) >= gpus and n.get("CPU", 0) >= (needs.cpus or 1)]
    if not fitting:
        raise Unavailable(
            f"no node of the cluster has what a shard needs: {needs.cpus or 1} CPU, {gpus:g} GPU"
        )
    part = min(int(node["CPU"] * gpus / node["GPU"]) for node in fitting) if gpus else 1
    return needs.cpus or max(part, 1), gpus


def run_shards(words: Sequence[str], count: int, needs: Needs) -> Generator[Shard, None, None]:
    """Yields each shard once, as it ends. Closing the iterator cancels the rest."""
    with _joined(needs.address) as ray:
        cpus, gpus = share_of([node["Resources"] for node in ray.nodes() if node["Alive"]], needs)
        # Ray copies a job's working_dir to each node, and starts its tasks there.
        shipped = ray.get_runtime_context().runtime_env.get("working_dir")
        folder = None if shipped else os.getcwd()
        path = [] if shipped else [os.path.abspath(entry) for entry in sys.path]
        task = ray.remote(
            num_cpus=cpus, num_gpus=gpus, max_retries=needs.retries, retry_exceptions=[RunnerKilled]
        )(_run_shard)
        pending = {
            task.remote([f"--shard={i}/{count}", f"--threads={cpus}", *words], i, folder, path): i
            for i in range(1, count + 1)
        }
        try:
            while pending:
                (ended,), _ = ray.wait(list(pending))
                number = pending.pop(ended)
                try:
                    yield ray.get(ended)
                except ray.exceptions.RayError as error:
                    cause = getattr(error, "cause", error)
                    yield Shard(number, None, f"{type(cause).__name__}: {cause}".splitlines()[0])
        finally:
            for reference in pending:
                ray.cancel(reference, force=True)
