"""campaign: one long `verify`, in shards on a Ray cluster, merged into one report."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from attncheck import _executable, _verify
from attncheck._cluster import Needs, run_shards
from attncheck._declare import Declarations, Unavailable, UsageError, as_text
from attncheck._shard import SHARD_FILES, Shard

if TYPE_CHECKING:
    from typing_extensions import Unpack

MOST_SHARDS = 10_000
_MARK = ".campaign"
_VERDICTS = {0: "passed", 1: "FAILED", 2: "ended in an error", 3: "earned no pass"}


def _require_sense(shards: int, needs: Needs) -> None:
    if not 1 <= shards <= MOST_SHARDS:
        raise UsageError(f"shards: give a number from 1 to {MOST_SHARDS}")
    if needs.cpus is not None and (needs.cpus < 1 or needs.cpus % 1):
        raise UsageError("cpus: give a whole number from 1")
    if needs.gpus is not None and not 0 <= needs.gpus <= 1:
        raise UsageError("gpus: give a number from 0 to 1, as a shard uses one GPU at most")
    if needs.retries < 0:
        raise UsageError("retries: give a whole number from 0")


def _folders(out: Path) -> list[Path]:
    found = [path for path in out.glob("shard-*") if re.fullmatch(r"shard-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("shard-")))


def _claim(out: Path) -> None:
    """Makes the folder, and refuses one in which a campaign would replace something else."""
    if (out / "run.json").exists() or (_folders(out) and not (out / _MARK).exists()):
        raise UsageError(f"{out} holds results that are not a campaign's: give another folder")
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / _MARK).touch()
    except OSError as error:
        raise UsageError(f"cannot write to the folder {out}: {error.strerror}") from error


def _forget(folder: Path) -> None:
    for name in SHARD_FILES:
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # what the user has put there stays
        folder.rmdir()


def _store(shard: Shard, out: Path) -> None:
    folder = out / f"shard-{shard.number}"
    folder.mkdir(exist_ok=True)
    for name, packed in shard.files.items():
        (folder / name).write_bytes(zlib.decompress(packed))


def _merge(out: Path) -> tuple[int, str]:
    done = subprocess.run(
        [_executable.find(), "report", f"--out={out}", "--", out],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    return done.returncode, done.stdout.strip()


def _conduct(words: Sequence[str], shards: int, out: Path, needs: Needs) -> tuple[int, str]:
    """The exit status and the text of the merged report, which names any shard that is missing."""
    stored = 0
    with contextlib.closing(run_shards(words, shards, needs)) as ended:
        for count, shard in enumerate(ended, 1):
            # Once a shard has run, the flags are right, and what it found is worth keeping.
            if shard.status == 2 and not stored:
                raise UsageError(shard.complaint)
            news = f"has no results: {shard.complaint}"
            if shard.files and shard.status in _VERDICTS:
                news = _VERDICTS[shard.status]
                # An earlier campaign's shards and reports stay until there is something newer.
                for folder in [] if stored else _folders(out):
                    _forget(folder)
                _store(shard, out)
                if not stored:
                    _merge(out)
                stored += 1
            print(f"[{count}/{shards}] shard {shard.number} {news}", file=sys.stderr, flush=True)
    if not stored:
        raise Unavailable(f"no shard has results: {shard.complaint}")
    return _merge(out)


def campaign(
    kernel: _verify.Kernel,
    *,
    shards: int,
    out: str | os.PathLike[str],
    cases: int | None = None,
    seed: int = 0,
    where: str = "",
    properties: str | Sequence[str] = (),
    timeout: float | str | None = None,
    shrink_time: float | str | None = None,
    address: str | None = None,
    cpus: int | None = None,
    gpus: float | None = None,
    retries: int = Needs.retries,
    **declarations: Unpack[Declarations],
) -> _verify.Result:
    """Runs `verify` in shards on a Ray cluster. `cases` counts all shards together.

    `address` to `retries` are the flags of `attncheck campaign`; the rest are those of `verify`.
    """
    declared = as_text(declarations)
    needs = Needs(address, cpus, gpus, retries, declared.get("device", "auto"))
    _require_sense(shards, needs)
    folder = Path(out).absolute()  # a task may start in another folder
    _claim(folder)
    name = kernel if isinstance(kernel, str) else _verify.name_of(kernel, folder)
    flags = {
        "cases": cases,
        "seed": seed,
        "where": where,
        "property": properties,
        "timeout": timeout,
        "shrink-time": shrink_time,
    }
    words = [*_verify.flag_words(kernel, name, flags, declared), name]
    status, report = _conduct(words, shards, folder, needs)
    return _verify.read_result(folder, status, report)


def main(
    shards: str,
    out: str,
    address: str,
    cpus: str,
    gpus: str,
    retries: str,
    device: str,
    *words: str,
) -> int:
    """The command, from flags that the executable has read. One that was not given is empty."""
    needs = Needs(
        address or None,
        int(cpus) if cpus else None,
        float(gpus) if gpus else None,
        int(retries or Needs.retries),
        device,
    )
    try:
        _require_sense(int(shards), needs)
        _claim(Path(out))
        status, report = _conduct(words, int(shards), Path(out), needs)
    except (UsageError, Unavailable) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 3
    except KeyboardInterrupt:
        print(f"error: interrupted; the shards that had ended are in {out}", file=sys.stderr)
        return 3
    print(report)
    return status
