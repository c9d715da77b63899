"""Tells from a traceback whether a kernel checked its arguments or had an accident."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# A report shows the end of a traceback, where the cause is.
_FRAMES_SHOWN, _CHARACTERS_SHOWN = 12, 8000

# What these raise is about one step of a kernel's work. Any other package is the kernel's own.
_TOOLS = {"torch", "triton", "numpy", "jax", "jaxlib", "ml_dtypes", "einops", "opt_einsum", "scipy"}
_TOOLS |= {"cupy", "numba", "sympy", *sys.stdlib_module_names}
# The functions of those tools that check a condition for their caller, or are whole operators.
_CHECKERS = re.compile(r"^_assert$|^_check(_\w+)?$|attention|attn")
_CHECK_TYPES = (AssertionError, NotImplementedError, RuntimeError, ValueError)
# An operator that fails with these words had accepted its arguments, and stumbled later.
_STUMBLES = re.compile(r"size of tensor a|expanded size|invalid for input of size|broadcast")
_ABOUT_VALUES = re.compile(r"(?<!math\.)\bis(nan|inf|finite)\(")
# Triton's limits on the size of a tile, which a kernel need not repeat for its head dims.
_TILE_LIMITS = re.compile(r"power of (2|two)|Input shapes should have|out of resource: shared")
# How PyTorch and JAX say that an operation has no derivative.
_NO_DERIVATIVE = re.compile(
    r"derivative for .* is not implemented|no autograd formula|[Dd]ifferentiation rule for"
)
# How they turn down, in the forward pass, an operation on a tensor that wants a gradient.
_NOT_UNDER_AUTOGRAD = re.compile(
    r"requires grad|automatic differentiation|Inference tensors|not support JVP|traced array"
)


def user_traceback(error: BaseException) -> str:
    """The traceback, without attncheck's own frames."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_PACKAGE, "<frozen importlib"))
    ]
    lines = traceback.format_list(frames[-_FRAMES_SHOWN:])
    return "".join([*lines, *traceback.format_exception_only(error)]).rstrip()[-_CHARACTERS_SHOWN:]


def _steps(error: BaseException) -> Iterator[TracebackType]:
    step = error.__traceback__
    while step is not None:
        yield step
        step = step.tb_next


def _is_tool(module: object) -> bool:
    return str(module).partition(".")[0].lstrip("_") in _TOOLS


def _is_own(step: TracebackType) -> bool:
    # Of attncheck's own files, only the adapters belong to a kernel.
    file = step.tb_frame.f_code.co_filename
    if file.startswith(_PACKAGE):
        return file.startswith(_PACKAGE + "_adapters")
    return not _is_tool(step.tb_frame.f_globals.get("__name__"))


def _is_raise(step: TracebackType) -> bool:
    """Whether the frame stopped at an `assert` or a `raise`."""
    code = step.tb_frame.f_code
    instruction = dis.opname[code.co_code[step.tb_lasti]]
    # JAX rebuilds tracebacks from frames that have since left their `with` blocks.
    if instruction == "RERAISE":
        return any(isinstance(x, (ast.Assert, ast.Raise)) for x in _nodes_at(step))
    return instruction == "RAISE_VARARGS"


@functools.lru_cache(maxsize=256)
def _nodes_in(file: str, line: int) -> list[Any]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return []
    nodes: list[Any] = [x for x in ast.walk(tree) if isinstance(x, (ast.stmt, ast.expr))]
    return [x for x in nodes if x.lineno <= line <= x.end_lineno]


def _nodes_at(step: TracebackType) -> list[Any]:
    """The statements and expressions around the line where the frame stopped, outermost first."""
    return _nodes_in(step.tb_frame.f_code.co_filename, step.tb_lineno)


def _tests_values(step: TracebackType) -> bool:
    """Whether the `assert`, or the `if` above the `raise`, only looks for NaNs or infinities."""
    tests = [x.test for x in _nodes_at(step) if isinstance(x, (ast.Assert, ast.If))][-1:]
    parts = [x for test in tests for x in (test.values if isinstance(test, ast.BoolOp) else [test])]
    return bool(parts) and all(_ABOUT_VALUES.search(ast.unparse(x)) for x in parts)


def _callees(step: TracebackType) -> Iterator[Any]:
    """What the frame was calling, if a plain or dotted name says so."""
    frame = step.tb_frame
    calls = [x for x in _nodes_at(step) if isinstance(x, ast.Call)]
    if sys.version_info >= (3, 11) and step.tb_lasti >= 0:
        _, line, _, column = next(
            itertools.islice(frame.f_code.co_positions(), step.tb_lasti // 2, None)
        )
        calls = [x for x in calls if (x.end_lineno, x.end_col_offset) == (line, column)]
    for call in calls:
        first, *rest = ast.unparse(call.func).split(".")
        found = frame.f_locals.get(first, frame.f_globals.get(first))
        for name in rest:
            found = getattr(found, name, None)
        if found is not None:
            yield found


def _checks_arguments(callee: Any) -> bool:
    """Whether it is a compiled kernel, a tool's attention operator, or a tool's own `assert`."""
    if _CHECKERS.search(str(getattr(callee, "__name__", ""))):
        return True
    if type(callee).__module__ == "torch._ops":
        return not str(callee).startswith(("aten.", "prims."))
    compiled = inspect.isbuiltin(callee) or type(callee).__module__.startswith(("nanob", "tvm_ffi"))
    module = getattr(callee, "__module__", None) or type(getattr(callee, "__self__", 0)).__module__
    return compiled and not _is_tool(module)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_check(error: BaseException) -> bool:
    if any(type(x).__name__ == "CompileTimeAssertionFailure" for x in _causes(error)):
        return True  # tl.static_assert
    steps = list(_steps(error))
    own = [step for step in steps if _is_own(step)]
    if own and own[-1] is steps[-1] and _is_raise(own[-1]):
        # A handler that rewords an accident makes no check of it. A missing key is a lookup table's
        # way to say no, and so is NotImplementedError a handler's.
        caught = error.__cause__ or error.__context__
        rewords = caught and any(x.tb_frame is own[-1].tb_frame for x in _steps(caught))
        if caught is None or not rewords or isinstance(caught, KeyError):
            return True
        return isinstance(error, NotImplementedError) or _is_check(caught)
    if type(error) not in _CHECK_TYPES or _STUMBLES.search(str(error)):
        return False
    if not own:  # the function itself is compiled, or is a tool's operator
        return steps[-1].tb_frame.f_code.co_filename.endswith("_binding.py") or any(
            _CHECKERS.search(step.tb_frame.f_code.co_name) for step in steps
        )
    # TVM's FFI adds a frame for each C++ function.
    compiled = own[-1].tb_frame.f_code.co_filename.endswith((".cu", ".cuh", ".cc", ".cpp", ".h"))
    return compiled or any(map(_checks_arguments, _callees(own[-1])))


def describe(error: BaseException, in_backward: bool) -> dict[str, bool]:
    """What the runner needs to know of a kernel's exception. harness/worker.hpp explains it."""
    is_check = _is_check(error)
    innermost = list(_steps(error))[-1]
    said = " ".join(map(str, _causes(error)))
    return {
        "check": is_check,
        "of_values": is_check and _tests_values(innermost),
        "tile_limit": bool(_TILE_LIMITS.search(said)) and "triton" in type(error).__module__,
        "absent": isinstance(error, NotImplementedError)
        or bool(_NO_DERIVATIVE.search(said))
        or (not in_backward and bool(_NOT_UNDER_AUTOGRAD.search(said))),
    }
