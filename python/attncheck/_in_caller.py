"""Answers the runner's calls with the caller's own function, and not with a worker's copy.

With `in_process` that holds for every call. Otherwise it holds for the few cases that confirm a
pass: see runner/in_caller.hpp.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import random
import selectors
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from attncheck import _worker
from attncheck._worker import forking
from attncheck._worker.channel import Channel

# Tells the runner of a socket on which it can have a pass confirmed.
CALLER = "ATTNCHECK_CALLER"
_PR_SET_PDEATHSIG = 1  # of <linux/prctl.h>
_LOOK_EVERY_SECONDS = 0.25
_ONE_AT_A_TIME = threading.Lock()  # each puts back the settings that it found

Function = Callable[..., Any] | None  # None: the one that the runner names


def readable(channels: list[Channel], seconds: float) -> list[Channel]:
    """Waits that long at most. `select` would fail in a process with over 1024 open files."""
    with selectors.PollSelector() as selector:
        for channel in channels:
            selector.register(channel, selectors.EVENT_READ, channel)
        return [key.data for key, _ in selector.select(seconds)]


def serve(relay: Channel, function: Function, is_running: Callable[[], bool]) -> None:
    """Answers for every worker that hands its channel over, until the runner ends."""
    servers: dict[Channel, _worker.Answers] = {}
    try:
        while is_running():
            for ready in readable([*servers, relay], _LOOK_EVERY_SECONDS):
                if ready is relay:
                    message = relay.receive()
                    if message is None:
                        return
                    named, (connection,) = message
                    channel = Channel(socket.socket(fileno=connection))
                    if server := _worker.send_declaration(channel, named, function):
                        servers[channel] = server
                    else:
                        channel.connection.close()
                elif not _worker.answer_next(ready, servers[ready]):
                    del servers[ready]
                    ready.connection.close()
    finally:
        for channel in servers:
            channel.connection.close()


@contextlib.contextmanager
def _as_in_a_worker() -> Iterator[None]:
    """Lifts what would fail a right function, and afterwards puts the random state back."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # pytest may be turning them into errors
        # JAX would otherwise take most of the GPU's memory, if this is its first use.
        undo.enter_context(mock.patch.dict(os.environ, XLA_PYTHON_CLIENT_PREALLOCATE="false"))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            undo.enter_context(torch.inference_mode(False))
            # Another thread or stream of the caller may be using a free block of the GPU's cache.
            cache = "attncheck._worker.frameworks.gpu_cache"
            undo.enter_context(mock.patch.multiple(cache, poison=mock.DEFAULT, trim=mock.DEFAULT))
            if dynamo := sys.modules.get("torch._dynamo"):
                for name in ("cache_size_limit", "accumulated_cache_size_limit"):
                    undo.callback(setattr, dynamo.config, name, getattr(dynamo.config, name))
            if torch.cuda.is_initialized():
                undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            # This one runs first. It is also the seed of a GPU that has not been used yet.
            undo.callback(torch.manual_seed, torch.initial_seed())
        yield


@contextlib.contextmanager
def confirming(
    relay: Channel, function: Function, is_running: Callable[[], bool]
) -> Iterator[None]:
    """Serves in a fork, which has all the caller's state and can change none of it.

    A fork cannot use the caller's threads or its CUDA context. With those, the caller serves.
    """

    def in_fork() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with _as_in_a_worker():
            serve(relay, function, lambda: True)

    pid = forking.start_if_forkable(in_fork)
    if pid is None:
        with _ONE_AT_A_TIME, _as_in_a_worker():
            serve(relay, function, is_running)
    relay.connection.close()  # so that nobody waits for a fork that has crashed
    try:
        yield
    finally:
        if pid is not None:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
