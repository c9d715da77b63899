"""The fork server: imports a kernel once, and forks its workers. See harness/fork_server.hpp."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import importlib
import json
import os
import random
import socket
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from attncheck._worker.channel import Channel

# From a worker's channel and declarations, and what `load` gave, to the end of its work.
Work = Callable[[Channel, list[str], Any], None]

_FRAMEWORKS = ("torch", "jax")
# Slow to import, and no part of a kernel.
_LIBRARIES = (*_FRAMEWORKS, "triton", "sympy", "scipy", "einops", "transformers")
_CUDA_ERROR_NOT_INITIALIZED = 3
# With it, torch.cuda.is_available() asks NVML and does not initialise CUDA.
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def _fork() -> int:
    state = random.getstate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of threads, which _obstacle looks for itself
        pid = os.fork()
    random.setstate(state)  # Python seeds a child anew, even where the import has set a seed
    return pid


def _shared_things() -> Iterator[str]:
    """The open files and the memory that forks would have in common."""
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # that of the listing is closed again
            if not fcntl.fcntl(int(number), fcntl.F_GETFL) & os.O_APPEND:  # as a log is
                yield os.readlink(f"/proc/self/fd/{number}")
    with open("/proc/self/maps", errors="replace") as maps:
        yield from (line.split(maxsplit=5)[-1].strip() for line in maps if " rw-s " in line)


def _obstacle(shared_before: set[str]) -> str:
    """Why a fork of this process would differ from a new process; "" if it would not."""
    with contextlib.suppress(OSError):  # the driver is not loaded
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED:
            return "CUDA is initialised"
    # A library that is ready for forks, as OpenBLAS is, ends its threads before the first.
    if (trial := _fork()) == 0:
        os._exit(int(getattr(sys.modules.get("torch.cuda"), "_is_in_bad_fork", bool)()))
    if os.waitpid(trial, 0)[1] and os.path.exists("/dev/nvidiactl"):
        return "PyTorch has used CUDA"
    if len(os.listdir("/proc/self/task")) > 1:
        return "threads are running"
    shared = set(_shared_things()) - shared_before
    stateless = ("/dev/nvidia", "/dev/null", "/dev/urandom")
    return next((f"{x} is open" for x in shared if not x.startswith(stateless)), "")


def _exit_after(work: Callable[[], object]) -> NoReturn:
    """Without the import's clean-up, which might remove what other workers still need."""
    status = 1
    try:
        work()
        status = 0
    except SystemExit as request:
        if isinstance(request.code, int | None):
            status = request.code or 0
        else:
            print(request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def start_if_forkable(work: Callable[[], object]) -> int | None:
    """Does the work in a child, and gives its id; or does nothing, if no fork could do it."""
    if _obstacle(set(_shared_things())):
        return None
    if (pid := _fork()) == 0:
        _exit_after(work)
    return pid


def _fork_worker(work: Callable[[], object]) -> int:
    """Forks twice, so that the runner adopts the worker, and can wait for it as for any child."""
    reading, writing = os.pipe()

    def start() -> None:
        os.close(reading)
        if (pid := _fork()) == 0:
            os.close(writing)
            os.setpgid(0, 0)
            _exit_after(work)
        os.setpgid(pid, pid)
        os.write(writing, str(pid).encode())

    if (middle := _fork()) == 0:
        _exit_after(start)
    os.close(writing)
    os.waitpid(middle, 0)
    with open(reading, "rb") as pipe:
        return int(pipe.read())


def _serve(channel: Channel, work: Work, loaded: Any) -> None:
    """Each order is three messages, with the worker's channel, its output and its lifeline."""
    files: list[int] = []

    def become_worker() -> None:
        channel.connection.close()
        own, output, _ = files
        for standard in (1, 2):
            os.dup2(output, standard)
        os.close(output)
        os.set_inheritable(own, False)
        work(Channel(socket.socket(fileno=own)), order["declarations"], loaded)

    gc.freeze()  # a collection in a worker then neither walks nor copies the imported objects
    while message := channel.receive():
        order, attached = message
        files += attached
        if "declarations" not in order:
            channel.send({})
            continue
        channel.send({"pid": _fork_worker(become_worker)})
        while files:
            os.close(files.pop())


def _attempt(channel: Channel, work: Work, load: Callable[[], Any], said: str) -> Any:
    """Loads in a child, which serves if it can. Else gives what that child imported and set."""
    reading, writing = os.pipe()

    def child() -> None:
        os.close(reading)
        shared, is_set = set(_shared_things()), _ASK_NVML in os.environ
        os.environ.setdefault(_ASK_NVML, "1")
        loaded = load()
        if not is_set:
            del os.environ[_ASK_NVML]
        if not (obstacle := _obstacle(shared)):
            os.close(writing)
            channel.send({"status": "ready", "message": said})
            return _serve(channel, work, loaded)
        names = [x for x in sys.modules if x.count(".") < 2 and x.partition(".")[0] in _LIBRARIES]
        modules = [x for x in names if getattr(sys.modules[x], "__spec__", None)]
        left = {"modules": modules, "path": list(map(str, sys.path)), "environ": dict(os.environ)}
        with open(writing, "w") as pipe:
            pipe.write(json.dumps(left | {"obstacle": obstacle}) + "\n")

    if (pid := _fork()) == 0:
        _exit_after(child)
    os.close(writing)
    with open(reading) as pipe:
        line = pipe.readline()
    os.waitpid(pid, 0)
    return json.loads(line) if line else None


def serve(channel: Channel, work: Work, load: Callable[[], Any], warm: Callable[[], None]) -> None:
    """Forks after the most that is safe: the kernel, the libraries that it uses, or its framework.

    `warm` does ahead what each worker would do in its first call. If this returns without having
    said "ready", the runner starts each worker as a new process.
    """

    def load_kernel() -> Any:
        loaded = load()
        warm()
        return loaded

    def load_libraries() -> None:
        # The kernel's file may have chosen and configured them before it imported them.
        os.environ.update(left["environ"])
        path, sys.path = sys.path, left["path"]
        for name in modules:
            importlib.import_module(name)
        warm()
        sys.path = path

    left = _attempt(channel, work, load_kernel, "the kernel")
    if left is None:
        return
    because = f", since after the kernel's import {left['obstacle']}"
    modules = sorted(left["modules"], key=lambda name: name.count("."))
    if _attempt(channel, work, load_libraries, "its libraries" + because):
        modules = [x for x in modules if x in _FRAMEWORKS]
        _attempt(channel, work, load_libraries, "its framework" + because)
