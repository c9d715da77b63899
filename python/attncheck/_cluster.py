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

    @property
    def complaint(self) -> str:
        return self.printed.rpartition("error: ")[2]


class RunnerKilled(Exception):
    """The executable died of a signal, as when its node ran out of memory."""


def _run_shard(words: Sequence[str], number: int, folder: str | None, path: list[str]) -> Shard:
    """The runner dies with the task, so that a lost attempt does not keep the GPU."""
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


def _task(*arguments: Any) -> tuple[str, Shard]:
    """The id of the node, and what came of the shard there."""
    node = importlib.import_module("ray").get_runtime_context().get_node_id()
    return node, _run_shard(*arguments)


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


def _fits(node: dict[str, float], cpus: int, gpus: float) -> bool:
    return node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus


def share_of(nodes: Sequence[dict[str, float]], needs: Needs) -> tuple[int, float]:
    """The cores and GPUs of one task. By default: a GPU, and its part of the cores."""
    gpus = needs.gpus
    if gpus is None:
        any_gpu = any(node.get("GPU") for node in nodes)
        gpus = int(needs.device == "cuda" or (needs.device == "auto" and any_gpu))
    fitting = [node for node in nodes if _fits(node, needs.cpus or 1, gpus)]
    if not fitting:
        raise Unavailable(
            f"no node of the cluster has what a shard needs: {needs.cpus or 1} CPU, {gpus:g} GPU"
        )
    part = min(int(node["CPU"] * gpus / node["GPU"]) for node in fitting) if gpus else 1
    return needs.cpus or max(part, 1), gpus


class _Nodes:
    """Knows on which nodes a shard could not start.

    Such a node is free again at once, so it would take, and lose, nearly every shard.
    """

    def __init__(self, ray: Any, needs: Needs) -> None:
        self._ray = ray
        self._broken: set[str] = set()
        self.cpus, self.gpus = share_of([n["Resources"] for n in self._alive().values()], needs)

    def _alive(self) -> dict[str, Any]:
        return {node["NodeID"]: node for node in self._ray.nodes() if node["Alive"]}

    def selector(self) -> dict[str, str]:
        return {"ray.io/node-id": f"!in({','.join(self._broken)})"} if self._broken else {}

    def try_elsewhere(self, node: str, shard: Shard) -> bool:
        """Notes what came of a shard on a node. True if it did not start, and another node may."""
        if shard.files:
            self._broken.discard(node)
            return False
        known = node in self._broken
        self._broken.add(node)
        alive = self._alive()
        others = alive.keys() - self._broken
        if not any(_fits(alive[other]["Resources"], self.cpus, self.gpus) for other in others):
            return False
        if not known:
            name = alive[node]["NodeManagerHostname"] if node in alive else node
            news = f"node {name} cannot start a shard, so another is tried: {shard.complaint}"
            print(news, file=sys.stderr, flush=True)
        return True


def run_shards(words: Sequence[str], count: int, needs: Needs) -> Generator[Shard, None, None]:
    """Yields each shard once, as it ends. Closing the iterator cancels the rest."""
    with _joined(needs.address) as ray:
        nodes = _Nodes(ray, needs)
        # Ray copies a job's working_dir to each node, and starts its tasks there.
        shipped = ray.get_runtime_context().runtime_env.get("working_dir")
        folder = None if shipped else os.getcwd()
        path = [] if shipped else [os.path.abspath(entry) for entry in sys.path]
        task = ray.remote(
            num_cpus=nodes.cpus,
            num_gpus=nodes.gpus,
            max_retries=needs.retries,
            retry_exceptions=[RunnerKilled],
        )(_task)

        def submit(number: int) -> Any:
            own = [f"--shard={number}/{count}", f"--threads={nodes.cpus}", *words]
            return task.options(label_selector=nodes.selector()).remote(own, number, folder, path)

        pending = {submit(number): number for number in range(1, count + 1)}
        try:
            while pending:
                (ended,), _ = ray.wait(list(pending))
                number = pending.pop(ended)
                try:
                    node, shard = ray.get(ended)
                except ray.exceptions.RayError as error:
                    cause = getattr(error, "cause", error)
                    yield Shard(number, None, f"{type(cause).__name__}: {cause}".splitlines()[0])
                    continue
                if nodes.try_elsewhere(node, shard):
                    pending[submit(number)] = number
                else:
                    yield shard
        finally:
            for reference in pending:
                ray.cancel(reference, force=True)
