"""The worker process of a Python function: declares it to the runner, and answers its calls."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import os
import resource
import socket
import sys
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from attncheck import _declare, _load, _misfit, _states
from attncheck._binding import Binding, infer_binding
from attncheck._declare import Unavailable, UsageError
from attncheck._operator import Operator
from attncheck._worker import forking
from attncheck._worker.channel import Channel
from attncheck._worker.exceptions import user_traceback
from attncheck._worker.server import Server

# Names a socket to the process that called verify(in_process=True).
RELAY = "ATTNCHECK_RELAY"
_FORK_SERVER = "--fork-server"  # in place of the declarations


class Answers(Protocol):
    """What serves the runner: a kernel's Server, or a formula's."""

    def declaration(self) -> dict[str, Any]: ...
    def answer(self, request: dict[str, Any], file: Any) -> dict[str, Any]: ...


def _framework_module(package: str, name: str) -> Any:
    try:
        return importlib.import_module(f"attncheck.{package}.for_{name}")
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise Unavailable(
            f"{sys.executable} has no {name}; $ATTNCHECK_PYTHON names another Python"
        ) from None


def _open_device(name: str, wanted: str, declared: Mapping[str, str]) -> Any:
    own = declared.get("device", "auto")
    if "auto" not in (own, wanted) and own != wanted:
        raise Unavailable(f"it is declared for {own}, and was to run on {wanted}")
    return _framework_module("_worker.frameworks", name).Arrays(own if wanted == "auto" else wanted)


def _adapters_framework(setup: Mapping[str, Any]) -> str:
    return "jax" if setup["name"].startswith("jax:") else "torch"


def _preload(setup: Mapping[str, Any]) -> Callable[..., Any] | None:
    """Imports what every worker needs. A worker meets any error again, and reports it."""
    with contextlib.suppress(Exception, SystemExit):
        if not setup["adapter"]:
            return _load.load(setup["name"])
        _framework_module("_worker.frameworks", _adapters_framework(setup))
        adapters = _framework_module("_adapters", setup["name"].partition(":")[0])
        for name in getattr(adapters, "PRELOADED", ()):
            importlib.import_module(name)
    return None


def _warm() -> None:
    for name in sys.modules.keys() & {"torch", "jax"}:
        _framework_module("_worker.frameworks", name).Arrays.warm()


def _formula_server(setup: dict[str, Any]) -> Answers:
    function = setup.get("loaded") or _load.load(setup["name"])
    _framework_module("_worker.frameworks", "torch")  # which says so if PyTorch is missing
    from attncheck._formula.worker import FormulaServer

    return FormulaServer(function, setup)


def _pass_options_as_listed(binding: Binding) -> None:
    """A kernel gets each option of a formula as the formula's author wrote its values."""
    for name, option in binding.operator.options.items():
        if name not in binding.bound or name in binding.operator.tensors:
            continue
        if not option["numeric"]:
            if option["choices"][1:] != ["yes"]:
                binding.declared[name] = "by_name"
        elif option["choices"][0] == "None" and binding.bound[name].default is not None:
            raise UsageError(f"its parameter {name} needs the default None, as the formula has")
        elif option["choices"][0] != "default":
            binding.declared.setdefault(f"default_{name}", "None")


def make_server(setup: dict[str, Any], function: Callable[..., Any] | None = None) -> Answers:
    """Loads what the runner names, unless the function is at hand."""
    if setup.get("formula"):
        return _formula_server(setup)
    told = _declare.parse(setup["declarations"])
    if setup["adapter"]:
        library, _, backend = setup["name"].partition(":")
        arrays = _open_device(_adapters_framework(setup), setup["device"], told)
        function = _framework_module("_adapters", library).adapter(backend, arrays.device)
        assert function is not None
        declared = _declare.declared_by(function) | told
    else:
        function = function or setup.get("loaded") or _load.load(setup["name"])
        if isinstance(function, type) and hasattr(function, "apply"):
            function = function.apply
        declared = _declare.declared_by(function) | told
        name = declared.get("framework") or _load.framework_of(function)
        arrays = _open_device(name, setup["device"], declared)
    operators = {signature["name"]: Operator(signature) for signature in setup["operators"]}
    op = declared.get("op") or setup["op"]
    formulas = {x["name"]: Operator(x) for x in setup["formulas"] if x["name"] == op}
    operators |= formulas
    if op and op not in operators:
        raise _declare.unknown_name("operator", op, operators)
    if translated := _states.translate(function, op, declared, arrays.sees_memory):
        function, op, declared = translated, translated.op, translated.declared
    binding = (
        Binding(function, operators[op], declared)
        if op
        else infer_binding(function, operators.values(), declared)
    )
    if not binding.fits:
        # A wrapper shows less of its framework than the function does.
        kept = binding.declared | {"framework": arrays.name}
        raise UsageError(_misfit.explain(binding, setup["name"], kept))
    if formulas:
        _pass_options_as_listed(binding)
    return Server(binding, list(declared), arrays, setup)


def send_declaration(
    channel: Channel, setup: dict[str, Any], function: Callable[..., Any] | None = None
) -> Answers | None:
    """Asks for the runner's tables. Then sends the declaration, or why there is none."""
    channel.send({"status": "tables"})
    if (tables := channel.receive()) is None:
        return None
    try:
        server = make_server(setup | tables[0], function)
        declaration = server.declaration()
    except (UsageError, Unavailable) as error:
        status = "usage" if isinstance(error, UsageError) else "environment"
        channel.send({"status": status, "message": f"{setup['name']}: {error}"})
        return None
    except (Exception, SystemExit) as error:
        message = f"{setup['name']} does not load in {sys.executable}:\n{user_traceback(error)}"
        channel.send({"status": "usage", "message": message})
        return None
    # One process answers one call at a time.
    channel.send(declaration | ({"max_workers": 1} if function else {}))
    return server


def answer_next(channel: Channel, server: Answers) -> bool:
    """False once the runner has no more calls."""
    message = channel.receive()
    if message is None:
        return False
    request, files = message
    try:
        channel.send(server.answer(request, files[0] if files else None))
    finally:
        for file in files:
            os.close(file)
    return True


def main(setup_text: str, declarations: list[str]) -> None:
    setup = json.loads(setup_text) | {"declarations": declarations}
    channel = Channel(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if RELAY in os.environ and not setup.get("formula"):
        relay = socket.socket(fileno=int(os.environ[RELAY]))
        socket.send_fds(relay, [json.dumps(setup).encode() + b"\n"], [channel.fileno()])
        return

    sys.argv = [setup["name"]]
    sys.stdout = sys.stderr  # both reach the runner, and this one is not held back by a buffer
    faulthandler.enable(all_threads=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Workers share the machine. Two threads still show a kernel's races.
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if any(name.startswith("NV_SANITIZER") for name in os.environ):
        os.environ.setdefault("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")

    def work(channel: Channel, declarations: list[str], loaded: Any) -> None:
        channel.watch()
        server = send_declaration(channel, setup | {"declarations": declarations, "loaded": loaded})
        while server and answer_next(channel, server):
            pass

    if declarations == [_FORK_SERVER]:
        forking.serve(channel, work, lambda: _preload(setup), _warm)
    else:
        work(channel, declarations, None)
