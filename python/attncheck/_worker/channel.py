"""The worker's end of the line to the runner. docs/architecture.md gives the protocol."""

from __future__ import annotations

import json
import os
import select
import socket
import sys
import threading
from collections.abc import Mapping
from types import FrameType
from typing import Any

# While one of these files is on the stack, a kernel is being built and is not running.
_COMPILERS = (
    "/triton/compiler/",
    "/triton/runtime/build.py",
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
    "/torch/_inductor/async_compile.py",
    "/torch/_inductor/codecache.py",
    "/torch/utils/cpp_extension.py",
    "/jax/_src/compiler.py",
    "/jax/_src/interpreters/mlir.py",
    "/numba/core/compiler.py",
    "/cutlass/base_dsl/compiler.py",
    "/cupy/cuda/compiler.py",
    "/flashinfer/jit/",
    "<frozen importlib",
)
_LOOK_EVERY_MS = 100


def _is_compiling(frame: FrameType | None) -> bool:
    while frame is not None:
        if any(part in frame.f_code.co_filename for part in _COMPILERS):
            return True
        frame = frame.f_back
    return False


class Channel:
    """One JSON object on each line, each with at most one file descriptor."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: Mapping[str, Any]) -> None:
        # A file name that is no UTF-8 would otherwise become JSON that the runner rejects.
        line = json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n"
        with self._sending:
            self.connection.sendall(line)

    def receive(self) -> tuple[dict[str, Any], list[int]] | None:
        """A message and its file descriptors; None at the end. The sender waits for an answer."""
        line = b""
        files: list[int] = []
        while not line.endswith(b"\n"):
            try:
                piece, attached, _, _ = socket.recv_fds(self.connection, 1 << 16, 1)
            except ConnectionError:
                return None
            if not piece:
                return None
            line += piece
            files += attached
        return json.loads(line), files

    def watch(self) -> None:
        """From now on, says "busy" while this thread compiles, and exits if the runner is gone."""
        thread = threading.get_ident()
        closed = select.poll()
        closed.register(self.connection, 0)

        def keep_watch() -> None:
            while not closed.poll(_LOOK_EVERY_MS):
                if _is_compiling(sys._current_frames().get(thread)):
                    self.send({"status": "busy"})
            os._exit(0)

        threading.Thread(target=keep_watch, daemon=True).start()
