"""A process that cleans up after its parent, even if that was killed with SIGKILL.

Usage: python _janitor.py PARENT FOLDER. Each line of its input is the session of the command that
runs from then on (0 for none), "keep" to spare the folder, or "end".
It is run as a script with `python -I -S`, so it imports only the standard library.
"""

import contextlib
import os
import select
import shutil
import signal
import sys
import time

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_DIE = 10  # a process that is stuck in a driver must not hold up the rest


def _members(session: int) -> list[int]:
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
            state, _, _, its_session = file.read().rpartition(b")")[2].split()[:4]
            if int(its_session) == session and state != b"Z":
                found.append(int(pid))
    return found


def end_session(session: int) -> None:
    """Kills a command that was started in a session of its own, and all that it has started."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while (members := _members(session)) and time.monotonic() < deadline:
        for pid in members:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def _next_order(parent: int, orders: int) -> bytes:
    # A fork of the parent holds the pipe open, so its end is not the only sign.
    while not select.select([orders], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
        if not os.path.exists(f"/proc/{parent}"):
            return b""
    with open(orders, "rb", buffering=0, closefd=False) as pipe:
        return pipe.readline().strip()


def main(parent: int, folder: str) -> None:
    # Ray kills the children of a task that it cancels, but not their children.
    if os.fork():
        os.wait()
        return
    session, keep = 0, False
    while (order := _next_order(parent, sys.stdin.fileno())) not in (b"", b"end"):
        if order == b"keep":
            keep = True
        else:
            session = int(order)
    if session:
        end_session(session)
    if not keep:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
