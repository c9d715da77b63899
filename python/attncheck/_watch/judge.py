"""The process that judges calls beside the model. cli/compare/watch.cpp is its other end."""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attncheck import _executable
from attncheck._declare import UsageError
from attncheck._scratch import import_path, python_environment
from attncheck._tensor_files import write_safetensors
from attncheck._watch import score_mod
from attncheck._watch.call import Shaped
from attncheck._watch.seen import Check, Seen
from attncheck._worker.channel import Channel

_MOST_WAITING = 8  # calls, each with its tensors in memory. With more, the model waits


class Judge:
    """A context manager. At its end, all that was submitted has been recorded in `seen`."""

    def __init__(self, seen: Seen, profile: str | None, folder: Path | None) -> None:
        self._seen, self._profile, self._folder = seen, profile, folder
        self._waiting: queue.Queue[tuple[Check, dict[str, Any], Mapping[str, Any]] | None]
        self._waiting = queue.Queue(_MOST_WAITING)
        self._score_mod = os.memfd_create("attncheck-score-mod")
        weakref.finalize(self, os.close, self._score_mod)
        self._score_mod_path = Path(f"/proc/{os.getpid()}/fd/{self._score_mod}")
        self._formula: dict[str, Any] = {}  # the reply to loading it
        ours, theirs = socket.socketpair()
        words = [_executable.find(), "watch", "--quiet", *[f"--profile={profile}"] * bool(profile)]
        with theirs:
            # Ctrl-C is for the model. The judge ends when this process does, as its input closes.
            self._process = subprocess.Popen(
                words,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=(errors := tempfile.TemporaryFile()),  # noqa: SIM115
                start_new_session=True,
                env=python_environment(import_path()) | {score_mod.FILE: str(self._score_mod_path)},
            )
        self._channel = Channel(ours)
        with errors:
            if (tables := self._channel.receive()) is None:
                ours.close()
                self._process.wait()
                errors.seek(0)
                raise UsageError(errors.read().decode().removeprefix("error: ").strip())
        self.operators = {x["name"]: Shaped(x) for x in tables[0]["operators"]}
        self.adapters: dict[str, str] = tables[0]["adapters"]  # each with its operator, or ""
        self._thread = threading.Thread(target=self._work, name="attncheck-judge", daemon=True)
        self._thread.start()

    def __enter__(self) -> Judge:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._waiting.put(None)
            self._thread.join()
        finally:
            self._process.kill()
            self._process.wait()
            self._channel.connection.close()

    def submit(self, check: Check, request: dict[str, Any], tensors: Mapping[str, Any]) -> None:
        """The tensors must be copies, which nothing changes any more."""
        request["profile"] = self._profile or request["profile"]
        while self._thread.is_alive():  # another thread may end the watch meanwhile
            with contextlib.suppress(queue.Full):
                return self._waiting.put((check, request, tensors), timeout=1)

    def _ask(self, request: Mapping[str, Any], file: int) -> dict[str, Any]:
        socket.send_fds(self._channel.connection, [b" "], [file], socket.MSG_NOSIGNAL)
        self._channel.send(request)
        if (reply := self._channel.receive()) is None:
            raise ConnectionError
        return reply[0]

    def _judge(self, request: dict[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
        # A file in memory has no name, so it cannot be left behind.
        with open(os.memfd_create("attncheck-call"), "wb") as file:
            write_safetensors(file, tensors)
            if recording := request.pop("score_mod"):
                name = f"{score_mod.__name__}:formula"
                self._formula = self._formula or self._ask({"load": name}, file.fileno())
                if "error" in self._formula:
                    return self._formula
                request |= self._formula
                self._score_mod_path.write_bytes(recording)
            reply = self._ask(request, file.fileno())
            if not self._seen.wants_dump(reply.get("cause", "")):
                return reply
            try:
                folder = tempfile.mkdtemp(prefix="attncheck-watch-", dir=self._folder)
                path = os.path.join(folder, "call.safetensors")
                if recording:
                    request["op_of_dump"] = score_mod.save(recording, folder)
                return reply | self._ask(request | {"dump": path}, file.fileno()) | {"dump": path}
            except OSError as error:  # the verdict stands
                return reply | {"error": f"no dump: {error!r}"}

    def _work(self) -> None:
        while job := self._waiting.get():
            started = time.perf_counter()
            try:
                reply = self._judge(*job[1:])
            except ConnectionError:
                reply = {"error": f"the judging process ended with status {self._process.wait()}"}
            except Exception as error:
                reply = {"error": f"attncheck failed: {error!r}"}
            self._seen.add_verdict(job[0], reply, time.perf_counter() - started)
