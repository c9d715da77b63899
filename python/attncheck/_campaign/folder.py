"""The folder of a campaign: one campaign at a time writes there, and it overwrites nothing.

An earlier campaign moves to earlier/N before a new one starts, so its pass cannot stand for the
new one. It is deleted once the same campaign has run again with no shard missing.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from attncheck import _executable
from attncheck._campaign.shard import SHARD_FILES, Shard
from attncheck._declare import Unavailable, UsageError
from attncheck._scratch import Scratch

_MARK = ".campaign"  # holds the flags of the campaign whose shards are beside it
_REPORTS = ("junit.xml", "report.md", "report.html", "tolerances.csv")


def _shard_folders(folder: Path) -> list[Path]:
    return [path for path in folder.glob("shard-*") if re.fullmatch(r"shard-\d+", path.name)]


def _shard_files(folder: Path) -> list[Path]:
    files = [shard / name for shard in _shard_folders(folder) for name in SHARD_FILES]
    return list(filter(os.path.lexists, files))


def _reports(folder: Path) -> list[Path]:
    return list(filter(os.path.lexists, [folder / name for name in _REPORTS]))


def _is_foreign(shard: Path) -> bool:
    """A campaign's shard has run in a temporary folder, which its command names."""
    if shard.is_dir() and not any(os.path.lexists(shard / name) for name in SHARD_FILES):
        return False
    try:
        command = json.loads((shard / "run.json").read_bytes())["command"]
        return not re.match(r"attncheck verify '?--out=.*/attncheck-\w+'? '?--shard=", command)
    except (OSError, ValueError, LookupError, TypeError):
        return True


def _remove_if_empty(folders: Sequence[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):  # what the user has put there stays
            folder.rmdir()


def _flock(file: int, operation: int) -> None:
    """Some shared file systems have no locks. There, `store` still overwrites no other's shard."""
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if isinstance(error, BlockingIOError):
            raise


class CampaignFolder:
    """`claimed` makes one."""

    def __init__(self, path: Path, lock: int, scratch: Scratch) -> None:
        self.path = path
        self.scratch = scratch  # inside the folder, so that every node can read a pickle there
        self._lock = lock
        self._flags = ""

    def _report(self, *folders: Path) -> tuple[int, str]:
        """`report --out` takes the folder's lock itself. The mark's keeps campaigns out."""
        _flock(self._lock, fcntl.LOCK_UN)
        words = [_executable.find(), "report", f"--out={self.path}", "--", *map(str, folders)]
        done = self.scratch.run(words)
        _flock(self._lock, fcntl.LOCK_EX)
        return done.returncode, (done.stderr + done.stdout).strip()

    def require_own_reports(self) -> None:
        """The executable knows its reports by their content, and looks before it reads a folder."""
        complaint = self._report()[1].removeprefix("error: ")
        if "would replace" in complaint:
            raise UsageError(complaint)

    def begin(self, words: Sequence[str], shards: int) -> None:
        """Moves an earlier campaign aside."""
        self._flags = re.sub(r"/attncheck-\w+/", "/", json.dumps([shards, *words]))
        mark = self.path / _MARK
        # CI collects every junit.xml that it finds, and `report` can make these again.
        for report in _reports(self.path):
            report.unlink()
        if files := _shard_files(self.path):
            numbered = (self.path / "earlier" / str(number) for number in itertools.count(1))
            kept = next(folder for folder in numbered if not os.path.lexists(folder))
            kept.mkdir(parents=True)
            (kept / _MARK).write_bytes(mark.read_bytes())
            for file in files:
                target = kept / file.relative_to(self.path)
                target.parent.mkdir(exist_ok=True)
                file.rename(target)
            _remove_if_empty(_shard_folders(self.path))
            print(f"the earlier campaign has moved to {kept}", file=sys.stderr, flush=True)
        mark.write_text(self._flags)

    def store(self, shard: Shard) -> None:
        folder = self.path / f"shard-{shard.number}"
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

    def merge(self) -> tuple[int, str]:
        """The exit status and the text of the merged report, which names any missing shard."""
        status, report = self._report(self.path)
        if status not in (0, 1, 3):
            raise (UsageError if status == 2 else Unavailable)(report.removeprefix("error: "))
        return status, report

    def forget_repeated(self) -> None:
        """Deletes the earlier runs of this very campaign."""
        for mark in list(self.path.glob(f"earlier/*/{_MARK}")):
            kept = mark.parent
            if mark.read_text() == self._flags and not any(map(_is_foreign, _shard_folders(kept))):
                for file in [*_shard_files(kept), mark]:
                    file.unlink()
                _remove_if_empty([*_shard_folders(kept), kept, kept.parent])


def _locked(path: Path, flags: int, cleanup: contextlib.ExitStack) -> int:
    file = os.open(path, flags, 0o666)
    cleanup.callback(os.close, file)
    _flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return file


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[CampaignFolder]:
    """Makes the folder and locks it. Refuses one that is in use, or holds something in the way."""
    with contextlib.ExitStack() as cleanup:
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock = _locked(path, os.O_RDONLY, cleanup)
            is_marked = (path / _MARK).exists()
            in_the_way = [
                *filter(os.path.lexists, [path / "run.json"]),
                *(x for x in _shard_folders(path) if not is_marked or _is_foreign(x)),
                *([] if is_marked else _reports(path)),
            ]
            if in_the_way:
                raise UsageError(f"{in_the_way[0]} is not a campaign's: give another folder")
            _locked(path / _MARK, os.O_RDWR | os.O_CREAT, cleanup)
            folder = CampaignFolder(path, lock, cleanup.enter_context(Scratch(inside=path)))
        except BlockingIOError:
            raise UsageError(
                f"another attncheck is writing to {path}: give another folder"
            ) from None
        except OSError as error:
            raise UsageError(f"cannot write to the folder {path}: {error.strerror}") from error
        folder.require_own_reports()
        yield folder
