"""Puts a campaign's shards into its folder.

The executable locks that folder, moves an earlier campaign aside and writes the reports:
see cli/campaign_folder.cpp.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from attncheck import _executable
from attncheck._campaign.shard import SHARD_FILES, Shard
from attncheck._declare import Unavailable, UsageError
from attncheck._scratch import Scratch


def scratch_in(path: Path) -> Scratch:
    """Inside the campaign's folder, so that every node can read a pickle there."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        return Scratch(inside=path)
    except OSError as error:
        raise UsageError(f"cannot write to the folder {path}: {error.strerror}") from error


def _error(status: int, printed: str) -> Exception:
    return (UsageError if status == 2 else Unavailable)(printed.strip().removeprefix("error: "))


@dataclass(frozen=True)
class CampaignFolder:
    """`claimed` makes one."""

    path: Path
    scratch: Scratch
    holder: subprocess.Popen[str]

    def store(self, shard: Shard) -> None:
        folder = self.path / f"shard-{shard.number}"
        # Some shared file systems have no locks.
        if any(os.path.lexists(folder / x) for x in SHARD_FILES):
            raise UsageError(f"something else has written to {folder} during the campaign")
        draft = self.scratch.folder / folder.name
        draft.mkdir()
        for name, packed in shard.files.items():
            (draft / name).write_bytes(zlib.decompress(packed))
        if not folder.exists():
            draft.rename(folder)
            return
        for name in shard.files:
            (draft / name).rename(folder / name)
        draft.rmdir()

    def merge(self, whole: bool) -> tuple[int, str]:
        """The exit status and the text of the merged report, which names any missing shard."""
        report, log = self.holder.communicate("whole\n" if whole else "partial\n")
        if self.holder.returncode not in (0, 1, 3):
            raise _error(self.holder.returncode, log)
        return self.holder.returncode, (log + report).strip()


@contextlib.contextmanager
def claimed(path: Path, scratch: Scratch, words: Sequence[str]) -> Iterator[CampaignFolder]:
    """Refuses a folder that is in use, or holds something in the way. `words` name the campaign."""
    with subprocess.Popen(
        [_executable.find(), "campaign-folder", f"--out={path}", "--", *words],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
    ) as holder:
        assert holder.stdout is not None
        news = holder.stdout.readline()
        if not news:
            complaint = holder.communicate()[1]
            raise _error(holder.returncode, complaint)
        print(news.lstrip(), end="", file=sys.stderr, flush=True)
        yield CampaignFolder(path, scratch, holder)


@contextlib.contextmanager
def ending_earlier_pass(path: Path) -> Iterator[None]:
    """After an error within it, an earlier campaign in the folder has been moved aside."""
    try:
        yield
    except BaseException:
        if (path / ".campaign").exists():
            with Scratch() as scratch, claimed(path, scratch, ["not started"]):
                pass
        raise
