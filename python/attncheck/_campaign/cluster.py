"""Runs the shards of one `verify` as Ray tasks, and brings their files back."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from attncheck._campaign.shard import RunnerKilled, Shard
from attncheck._declare import Unavailable
from attncheck._scratch import import_path

_SECONDS_BETWEEN_LOOKS = 5


@dataclass(frozen=True)
class Needs:
    """Where the shards run, and what each gets. None stands for the default."""

    address: str | None = None
    cpus: int | None = None
    gpus: float | None = None
    retries: int = 3
    device: str = "auto"
    environment: Mapping[str, str] = field(default_factory=dict)  # beside the node's own


def _task() -> Callable[..., tuple[str, Shard | str]]:
    """Ray sends a nested function whole, so that it answers even from a node without attncheck."""

    def shard(*arguments: Any) -> tuple[str, Shard | str]:
        node = importlib.import_module("ray").get_runtime_context().get_node_id()
        try:
            return node, importlib.import_module("attncheck._campaign.shard").run_shard(*arguments)
        except (ImportError, OSError) as error:
            return node, f"{type(error).__name__}: {error}"

    return shard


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


def _say(news: str) -> None:
    print(news, file=sys.stderr, flush=True)


class _Nodes:
    """Knows on which nodes a shard came to nothing.

    Such a node is free again at once, so it would take, and lose, nearly every shard.
    """

    def __init__(self, ray: Any, needs: Needs) -> None:
        self._ray = ray
        self._avoided: set[str] = set()
        self._said_waiting = False
        self.proven: set[str] = set()  # those that have checked a case
        self.cpus, self.gpus = share_of([n["Resources"] for n in self._alive().values()], needs)

    def _alive(self) -> dict[str, Any]:
        return {node["NodeID"]: node for node in self._ray.nodes() if node["Alive"]}

    def any_left(self) -> bool:
        others = [node for key, node in self._alive().items() if key not in self._avoided]
        return any(_fits(node["Resources"], self.cpus, self.gpus) for node in others)

    def selector(self) -> dict[str, str]:
        return {"ray.io/node-id": f"!in({','.join(self._avoided)})"} if self._avoided else {}

    def may_be_at_fault(self, node: str, shard: Shard) -> bool:
        """Notes what came of a shard on a node. True if another node might do better."""
        if not shard.broke_off and (shard.refusal is None or node in self.proven):
            self._avoided.discard(node)
            self.proven.add(node)
            return False
        known = node in self._avoided
        self._avoided.add(node)
        if not known and self.any_left():
            host = self._alive().get(node, {}).get("NodeManagerHostname", "lost")
            _say(f"another node is tried after {host} ({node[:8]}): {shard.complaint}")
        return True

    def say_if_waiting(self) -> None:
        waiting = not self.any_left()
        if waiting and not self._said_waiting:
            _say("waiting for a node that can run a shard; Ctrl-C keeps those that have ended")
        self._said_waiting = waiting


def _collect(ray: Any, reference: Any, number: int) -> tuple[str | None, Shard]:
    """The node of a task that has ended, or None if every attempt was lost, and its shard."""
    try:
        node, shard = ray.get(reference)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        return None, Shard(number, None, f"{type(cause).__name__}: {cause}".splitlines()[0])
    return node, Shard(number, None, shard) if isinstance(shard, str) else shard


def run_shards(words: Sequence[str], count: int, needs: Needs) -> Generator[Shard, None, None]:
    """Yields each shard once, as it ends. Closing the iterator cancels the rest."""
    with _joined(needs.address) as ray:
        nodes = _Nodes(ray, needs)
        # Ray copies a job's working_dir to each node, and starts its tasks there.
        shipped = ray.get_runtime_context().runtime_env.get("working_dir")
        folder = None if shipped else os.getcwd()
        path = [] if shipped else import_path()
        # Ray 2.61 leaves every GPU visible to a task that asks for none.
        environment = {**needs.environment, **({} if nodes.gpus else {"CUDA_VISIBLE_DEVICES": ""})}
        task = ray.remote(
            num_cpus=nodes.cpus,
            num_gpus=nodes.gpus,
            max_retries=needs.retries,
            retry_exceptions=[RunnerKilled],
        )(_task())

        def submit(number: int) -> Any:
            own = [f"--shard={number}/{count}", f"--threads={nodes.cpus}", *words]
            placed = task.options(label_selector=nodes.selector())
            return placed.remote(own, number, folder, path, environment)

        pending = {submit(number): number for number in range(1, count + 1)}
        # Shards that checked nothing, and wait for some node to show that it can do better.
        refused: list[Shard] = []
        try:
            while pending:
                ended, _ = ray.wait(list(pending), timeout=_SECONDS_BETWEEN_LOOKS)
                if not ended:
                    nodes.say_if_waiting()
                    continue
                number = pending.pop(ended[0])
                node, shard = _collect(ray, ended[0], number)
                if node is None or not nodes.may_be_at_fault(node, shard):
                    yield shard
                elif not shard.broke_off:
                    refused.append(shard)
                elif nodes.any_left():
                    pending[submit(number)] = number
                else:
                    yield shard
                if refused and nodes.any_left():
                    pending |= {submit(again.number): again.number for again in refused}
                    refused.clear()
            # What only a doubtful node has refused must not count beside what another has checked.
            for shard in refused:
                yield Shard(shard.number, None, shard.complaint) if nodes.proven else shard
        finally:
            for reference in pending:
                ray.cancel(reference, force=True)
