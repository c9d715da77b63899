"""`attncheck.watch`: checks the attention calls that a model makes. docs/watch.md is its manual."""

from __future__ import annotations

import contextlib
import importlib
import numbers
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attncheck._declare import Declarations, Unavailable, UsageError, as_text
from attncheck._watch.seen import Seen

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Four heads of 2048 tokens, which take a core about a second, forward and backward.
_PAIRS = 1 << 24
_only_one = threading.Lock()


@contextlib.contextmanager
def watch(
    *functions: Callable[..., Any],
    budget: float = 1.0,
    pairs: float = _PAIRS,
    ignore: str | Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **declarations: Unpack[Declarations],
) -> Iterator[Seen]:
    """Checks the attention calls that PyTorch code makes inside the block, forward and backward.

    It sees scaled_dot_product_attention, transformers' attention functions, the libraries that have
    adapters, and `functions`, to which `declarations` apply. A `profile` holds for every call.

    The first call of each kind in each layer is checked. Further ones are checked while that has
    taken less than `budget` times the block's own time, which counts as at least 10 seconds. Of a
    call with more than `pairs` pairs of a query and a key, a part is checked. `ignore` names
    arguments that change no result. The dump of a bad call goes into a new folder inside `out`.

    At the end it prints its report, unless `quiet`. A bad call raises nothing: assert `seen.ok`.
    """
    for name, value, least in (("budget", budget, 0), ("pairs", pairs, 1)):
        if not (isinstance(value, numbers.Real) and value >= least):
            raise UsageError(f"{name}={value!r}: give a number from {least}, or math.inf")
    if out is not None:
        try:
            Path(out).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"out={out} cannot be a folder: {error.strerror}") from None
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise Unavailable(f"a watch needs PyTorch: {error}") from None
    from attncheck._watch.intercept import Interception
    from attncheck._watch.judge import Judge
    from attncheck._watch.observe import Observer

    declared = as_text(declarations)
    ignored = {*ignore.replace(",", " ").split()} if isinstance(ignore, str) else {*ignore}
    if not _only_one.acquire(blocking=False):
        raise UsageError("a watch is open already, and it sees the calls of all threads")
    with contextlib.ExitStack() as stack:
        stack.callback(_only_one.release)
        seen = Seen()
        folder = None if out is None else Path(out).absolute()
        judge = stack.enter_context(Judge(seen, declared.get("profile"), folder))
        observer = Observer(seen, judge, budget, pairs, ignored)
        interception = stack.enter_context(Interception(observer, judge, declared))
        interception.start(functions)
        seen.begin(interception.wrap)
        try:
            yield seen
        finally:
            observer.stop()
            stopped = time.perf_counter()
            stack.close()
            seen.end(stopped)
            if not quiet:
                print(seen, flush=True)
