"""verify and repro: run the executable on a function, and read its results."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from attncheck import _executable, _in_caller, _load, _worker
from attncheck._declare import Declarations, Unavailable, UsageError, as_text, declared_by
from attncheck._formula import description_of
from attncheck._scratch import Scratch, import_path, python_environment
from attncheck._transfer import pickling, setup
from attncheck._worker.channel import Channel

if TYPE_CHECKING:
    from typing_extensions import Unpack

Kernel = Callable[..., Any] | str

_PROGRESS = re.compile(r"^progress: .*\n", re.M)
_ECHO_EVERY_SECONDS = 0.25


@dataclass(frozen=True)
class Failure:
    """One fault, with the smallest case that shows it."""

    property: str
    case: str
    symptom: str
    tensor: str
    message: str
    hints: tuple[str, ...]
    reproduce: str
    summary: str = ""  # as in "dk is wrong with GQA"
    trigger: str = ""  # conditions for `where`, or "always"; empty where they were not found
    rank: str = ""  # the gravest first: "silent", "loud", "silent_at_edge", "loud_at_edge"


@dataclass(frozen=True, repr=False)
class Result:
    """What a run found. It prints as the command's report."""

    verdict: str  # "pass", "fail" or "unchecked"
    counts: Counter[str]  # of cases, by outcome; "weak" ones do not count as "pass"
    failures: tuple[Failure, ...]  # of each kernel, the gravest first
    report: str
    # The declarations that it lacks, and was checked under, as in {"layout": "bhtd"}.
    learned: Mapping[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.report


def _failure(line: Any) -> Failure:
    finding = line["findings"][0]
    return Failure(
        property=line["property"],
        case=line["case"],
        symptom=finding["symptom"],
        tensor=finding["tensor"],
        message=finding["message"],
        hints=tuple(line["failure"]["hints"]),
        reproduce=line["failure"]["reproduce"],
        summary=line["failure"]["summary"],
        trigger=line["failure"].get("trigger", ""),
        rank=line["failure"]["rank"],
    )


def read_result(folder: Path, status: int, report: str, scratch: Scratch) -> Result:
    """Of a run or a campaign, as `attncheck report` counts its cases and groups its failures."""
    words = [_executable.find(), "report", "--format=json", "--", str(folder)]
    done = scratch.run(words)
    if not done.stdout:
        raise Unavailable(done.stderr.strip().removeprefix("error: "))
    kernels = json.loads(done.stdout)["kernels"]
    counts = sum((Counter(kernel["counts"]) for kernel in kernels), Counter[str]())
    failures = tuple(_failure(line) for kernel in kernels for line in kernel["failures"])
    learned = dict(text.split("=", 1) for kernel in kernels for text in kernel["learned"])
    verdict = {0: "pass", 1: "fail"}.get(status, "unchecked")
    return Result(verdict, counts, failures, report, learned)


def _progress_of(printed: IO[str]) -> Iterator[list[str]]:
    """Each time, the new lines. The runner shares the file's offset, which `pread` leaves alone."""
    seen = 0
    while True:
        fresh = os.pread(printed.fileno(), os.fstat(printed.fileno()).st_size - seen, seen)
        lines = fresh[: fresh.rfind(b"\n") + 1]
        seen += len(lines)
        yield _PROGRESS.findall(lines.decode(errors="replace"))


def _follow(
    runner: subprocess.Popen[Any], printed: IO[str], relay: Channel, function: _in_caller.Function
) -> None:
    """Shows the runner's progress until it ends, and confirms a pass when it asks for that."""
    progress = _progress_of(printed)

    def is_running() -> bool:
        for line in next(progress):
            print("attncheck", line, end="", file=sys.stderr, flush=True)
        return runner.poll() is None

    while not _in_caller.readable([relay], _ECHO_EVERY_SECONDS):
        if not is_running():
            return
    is_asked = relay.connection.recv(1, socket.MSG_PEEK)  # else the runner is ending
    with (
        _in_caller.confirming(relay, function, is_running) if is_asked else contextlib.nullcontext()
    ):
        while is_running():
            with contextlib.suppress(subprocess.TimeoutExpired):
                runner.wait(_ECHO_EVERY_SECONDS)


def _execute(
    words: list[str], scratch: Scratch, in_process: bool, function: _in_caller.Function
) -> tuple[int, str]:
    environment = python_environment(import_path())
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if in_process:
        environment[_worker.RELAY] = str(theirs.fileno())
        words = [*words, "--threads", "1", "--timeout", "500h"]  # a debugger may stop for long
    elif function is not None:
        environment[_in_caller.CALLER] = str(theirs.fileno())
    with ours, theirs, tempfile.TemporaryFile("w+", errors="replace") as printed:

        def report() -> str:
            printed.seek(0)
            return _PROGRESS.sub("", printed.read()).strip()

        with scratch.started(
            [_executable.find(), *words],
            stdout=printed,
            stderr=printed,
            env=environment,
            pass_fds=[theirs.fileno()],
        ) as runner:
            theirs.close()
            try:
                if in_process:  # where progress would get in a debugger's way
                    _in_caller.serve(Channel(ours), function, lambda: runner.poll() is None)
                else:
                    _follow(runner, printed, Channel(ours), function)
                runner.wait()
            except KeyboardInterrupt:
                runner.terminate()  # on which it prints the faults that it has found
                ours.close()
                runner.wait()
                print(report(), file=sys.stderr, flush=True)
                if ".pickle" in report().partition("attncheck repro ")[2]:
                    scratch.keep()
                raise
        return runner.returncode, report()


def name_of(
    kernel: Kernel, declared: Mapping[str, str], scratch: Scratch, in_process: bool = False
) -> str:
    """By which a worker finds the kernel, for which it may be pickled into `scratch`."""
    stem = kernel.rpartition(":")[2] if isinstance(kernel, str) else getattr(kernel, "__name__", "")
    path = scratch.folder / (re.sub(r"\W", "", stem or "function") + ".pickle")
    try:
        return setup.ship(
            kernel, (declared_by(kernel) | dict(declared)).get("framework"), path, scratch
        )
    except setup.NotCarried:
        if not in_process:
            raise
    # The name is then only for the reproducer, which must not run other code than the caller's.
    path.unlink(missing_ok=True)
    return str(path)


def _name_of_formula(formula: Kernel, scratch: Scratch) -> str:
    """By which a worker finds it. It never runs in this process, whose kernel could harm it."""
    if callable(formula) and description_of(formula) is None:
        raise UsageError("op is no formula: put @attncheck.formula(...) above the function")
    try:
        return setup.ship(formula, "torch", scratch.folder / "op.formula.pickle", scratch)
    except setup.NotCarried as error:
        raise UsageError("the formula: " + str(error).rpartition(". Pass in_process")[0]) from None


def flag_words(
    kernel: Kernel, flags: Mapping[str, object], declarations: Mapping[str, str]
) -> list[str]:
    """The flags of a command on a kernel. A list is joined by commas."""
    declared = dict(declarations)
    # A pickle says less of its framework than the process that made it.
    if (
        callable(kernel)
        and not pickling.imported(kernel)
        and "framework" not in declared_by(kernel)
    ):
        declared.setdefault("framework", _load.framework_of(kernel))
    # These three have flags of their own, which any kind of kernel takes.
    own = {key: declared.pop(key, None) for key in ("op", "device", "profile")}
    words = []
    for key, value in {**flags, **own}.items():
        text = ",".join(value) if isinstance(value, (list, tuple)) else value
        if text not in (None, ""):
            words.append(f"--{key}={text}")
    return words + [f"--declare={key}={value}" for key, value in declared.items()]


def _record_no_start(command: str, out: object, error: BaseException, scratch: Scratch) -> None:
    """Gives the executable a kernel that fails to load with this error.

    An earlier pass in `out` then no longer stands, and the folder says why.
    """
    if not out:
        return
    kernel = scratch.folder / "not_started.py"
    cause = str(error) or type(error).__name__
    kernel.write_text(f"import attncheck\nraise attncheck.UsageError({cause!a})\n")
    _execute([command, f"--out={out}", str(kernel)], scratch, False, None)


def _run(
    words: list[str],
    kernel: Kernel,
    flags: Mapping[str, object],
    declarations: Mapping[str, object],
    in_process: bool,
) -> Result:
    op: Any = declarations.get("op", "")
    with Scratch() as scratch:
        try:
            declared = as_text({key: x for key, x in declarations.items() if key != "op"})
            if op:
                is_formula = callable(op) or ":" in str(op)
                declared["op"] = _name_of_formula(op, scratch) if is_formula else str(op)
            name = name_of(kernel, declared, scratch, in_process)
        except BaseException as error:
            _record_no_start(words[0], flags["out"], error, scratch)
            raise
        function = None if isinstance(kernel, str) else kernel
        if imported := pickling.imported(kernel):
            function = imported.function()
        folder = Path(str(flags["out"] or scratch.folder / "results"))
        words += flag_words(kernel, {**flags, "out": folder}, declared)
        words += ["--kernel", name] if words[0] == "repro" else [name]
        status, report = _execute(words, scratch, in_process, function)
        if status == 2:
            raise UsageError(
                report.rpartition("error: ")[2] if report.count("error: ") == 1 else report
            )
        if status not in (0, 1) and (status != 3 or re.search("^error: ", report, re.M)):
            raise Unavailable(report.removeprefix("error: "))
        result = read_result(folder, status, report, scratch)
        # The commands that reproduce the failures name the pickle.
        if result.failures and any(scratch.folder.glob("*.pickle")):
            shutil.rmtree(scratch.folder / "results", ignore_errors=True)
            scratch.keep()
        return result


def verify(
    kernel: Kernel,
    *,
    cases: int | None = None,
    time: float | str | None = None,
    seed: int = 0,
    where: str = "",
    properties: str | Sequence[str] = (),
    model: str | os.PathLike[str] | None = None,
    tp: int | None = None,
    timeout: float | str | None = None,
    shrink_time: float | str | None = None,
    out: str | os.PathLike[str] | None = None,
    in_process: bool = False,
    **declarations: Unpack[Declarations],
) -> Result:
    """Draws cases, and holds a function, or a kernel of that name, against the reference.

    The keywords up to `out` are the flags of `attncheck verify`; the rest are those of `declare`.
    With `in_process` the function runs in this process, where a debugger reaches it.
    Raises UsageError for bad usage, and Unavailable where the machine lacks what was asked for.
    """
    flags = {
        "cases": cases,
        "time": time,
        "seed": seed,
        "where": where,
        "property": properties,
        "model": model,
        "tp": tp,
        "timeout": None if in_process else timeout,
        "shrink-time": shrink_time,
        "out": out,
    }
    return _run(["verify"], kernel, flags, declarations, in_process)


def repro(
    kernel: Kernel,
    case: str,
    *,
    property: str = "accuracy",
    in_process: bool = False,
    **declarations: Unpack[Declarations],
) -> Result:
    """Runs one case, as `attncheck repro` does. Nothing is probed, so an LSE must be declared."""
    flags = {"property": property, "out": None}
    return _run(["repro", case, "--no-probe"], kernel, flags, declarations, in_process)
