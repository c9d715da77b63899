"""campaign: one long `verify`, in shards on a Ray cluster, merged into one report."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from attncheck import _verify
from attncheck._campaign.cluster import Needs, run_shards
from attncheck._campaign.folder import claimed, ending_earlier_pass, scratch_in
from attncheck._declare import Declarations, Unavailable, UsageError, as_text
from attncheck._scratch import Scratch
from attncheck._transfer import setup

if TYPE_CHECKING:
    from typing_extensions import Unpack

MOST_SHARDS = 10_000  # all are submitted at once, and each wait looks at every one
_VERDICTS = {0: "passed", 1: "FAILED", 2: "ended in an error", 3: "earned no pass"}


def _require_sense(shards: int, needs: Needs) -> None:
    if not 1 <= shards <= MOST_SHARDS:
        raise UsageError(f"shards: give a number from 1 to {MOST_SHARDS}")
    if needs.cpus is not None and (needs.cpus < 1 or needs.cpus % 1):
        raise UsageError("cpus: give a whole number from 1")
    if needs.gpus is not None and not 0 <= needs.gpus <= 1:
        raise UsageError("gpus: give a number from 0 to 1, as a shard uses one GPU at most")
    if needs.gpus == 0 and needs.device == "cuda":
        raise UsageError("gpus: a shard with 0 GPUs runs on the host, and the device is cuda")
    if needs.retries < 0:
        raise UsageError("retries: give a whole number from 0")


def _conduct(
    words: Sequence[str], shards: int, out: Path, scratch: Scratch, needs: Needs
) -> tuple[int, str]:
    """The exit status and the text of the merged report."""
    stored = 0
    with (
        claimed(out, scratch, [str(shards), *words]) as folder,
        contextlib.closing(run_shards(words, shards, needs)) as ended,
    ):
        for count, shard in enumerate(ended, 1):
            # Once a shard has run, the flags are right, and what it found is worth keeping.
            if shard.status == 2 and not stored:
                raise UsageError(shard.complaint)
            news = f"has no results: {shard.complaint}"
            if shard.files and shard.status in _VERDICTS:
                news = _VERDICTS[shard.status]
                # The commands that reproduce its failures name the pickle.
                if shard.status == 1 and any(scratch.folder.glob("*.pickle")):
                    scratch.keep()
                folder.store(shard)
                stored += 1
            print(f"[{count}/{shards}] shard {shard.number} {news}", file=sys.stderr, flush=True)
        if not stored:
            raise Unavailable(f"no shard has results: {shard.complaint}")
        return folder.merge(whole=stored == shards)


def campaign(
    kernel: _verify.Kernel,
    *,
    shards: int,
    out: str | os.PathLike[str],
    cases: int | None = None,
    seed: int = 0,
    where: str = "",
    properties: str | Sequence[str] = (),
    model: str | os.PathLike[str] | None = None,
    tp: int | None = None,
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
    path = Path(out).absolute()  # a task may start in another folder
    with ending_earlier_pass(path):
        declared = as_text(declarations)
    device = declared.get("device", "auto")
    needs = Needs(address, cpus, gpus, retries, device, setup.variables_set_for(kernel))
    _require_sense(shards, needs)
    flags = {
        "cases": cases,
        "seed": seed,
        "where": where,
        "property": properties,
        "model": model,
        "tp": tp,
        "timeout": timeout,
        "shrink-time": shrink_time,
    }
    with scratch_in(path) as scratch:
        try:
            with ending_earlier_pass(path):
                name = _verify.name_of(kernel, declared, scratch)
        except setup.NotCarried as error:
            raise UsageError(f"{error}, with `verify`") from None
        words = [*_verify.flag_words(kernel, flags, declared), name]
        status, report = _conduct(words, shards, path, scratch, needs)
        return _verify.read_result(path, status, report, scratch)


def main(shards: str, out: str, needs_as_json: str, *words: str) -> int:
    """The command, whose flags the executable has read. `words` are for each shard's `verify`."""
    needs = Needs(**json.loads(needs_as_json))
    try:
        _require_sense(int(shards), needs)
        with scratch_in(Path(out)) as scratch:
            status, report = _conduct(words, int(shards), Path(out), scratch, needs)
    except (UsageError, Unavailable) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 3
    except KeyboardInterrupt:
        print(f"error: interrupted; the shards that had ended are in {out}", file=sys.stderr)
        return 3
    try:
        print(report, flush=True)
    except OSError as error:
        print(f"error: cannot write to the standard output: {error.strerror}", file=sys.stderr)
        os._exit(1 if status == 1 else 2)  # Python would flush again, and exit with 120
    return status
