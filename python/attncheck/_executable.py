"""Finds the attncheck executable, which holds every rule."""

import os
import signal
from pathlib import Path

from attncheck._declare import UsageError


def find() -> str:
    """$ATTNCHECK_EXECUTABLE, else the one shipped in the wheel, else that of this checkout."""
    # Python would then take every exit status for 0, which is a pass.
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        raise UsageError(
            "this process ignores SIGCHLD, so it cannot learn a verdict: call "
            "signal.signal(signal.SIGCHLD, signal.SIG_DFL) first"
        )
    named = os.environ.get("ATTNCHECK_EXECUTABLE")
    package = Path(__file__).resolve().parent
    built = [package / "bin" / "attncheck", package.parent.parent / "build" / "attncheck"]
    for path in [Path(named)] if named else built:
        if path.is_file():
            return str(path.absolute())
    raise FileNotFoundError(
        f"$ATTNCHECK_EXECUTABLE is {named}, which is no file"
        if named
        else "the attncheck executable is missing: install the package with pip, or build it"
    )
