"""A temporary folder, and commands, none of which outlives this process."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from attncheck import _janitor


def python_environment(path: Sequence[str]) -> dict[str, str]:
    """Under it, a worker runs in this interpreter, with that import path."""
    own = {"ATTNCHECK_PYTHON": sys.executable, "PYTHONPATH": os.pathsep.join(path)}
    if sys.flags.optimize:
        own["PYTHONOPTIMIZE"] = str(sys.flags.optimize)
    return os.environ | own


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


class Scratch:
    """A context manager. At its end `folder` is removed, unless `keep` was called."""

    def __init__(self, inside: Path | None = None) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="attncheck-", dir=inside)).absolute()
        # In a session of its own, a signal to this process's group does not reach it.
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", _janitor.__file__, str(os.getpid()), self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def __enter__(self) -> Scratch:
        return self

    def __exit__(self, *_: object) -> None:
        self._janitor.communicate(b"end\n")

    def keep(self) -> None:
        self._tell("keep")

    def _tell(self, order: object) -> None:
        assert self._janitor.stdin is not None
        self._janitor.stdin.write(f"{order}\n".encode())

    @contextlib.contextmanager
    def started(self, words: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[Any]]:
        """Starts a command, with the options of Popen. At the end, all of it is killed."""
        with subprocess.Popen(
            words, stdin=subprocess.DEVNULL, start_new_session=True, **options
        ) as process:
            try:
                self._tell(process.pid)
                yield process
            finally:
                _janitor.end_session(process.pid)
                self._tell(0)

    def run(
        self,
        words: Sequence[str],
        environment: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Runs a command to its end. It prints to files, as a stray child would hold a pipe."""
        with (
            tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as out,
            tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors,
        ):
            with self.started(
                words, stdout=out, stderr=errors, env=environment, cwd=cwd
            ) as command:
                status = command.wait()
            out.seek(0)
            errors.seek(0)
            return subprocess.CompletedProcess(words, status, out.read(), errors.read())
