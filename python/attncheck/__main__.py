"""The installed command: the executable, with this interpreter for Python kernels."""

import os
import signal
import sys

from attncheck import _executable


def main() -> None:
    os.environ.setdefault("ATTNCHECK_PYTHON", sys.executable)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        executable = _executable.find()
    except FileNotFoundError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(3)
    # Python ignores this signal, and the executable would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(executable, [executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()
