"""Workers are forks of one import, unless a fork would differ from a new process."""

from pathlib import Path

import pytest

KERNEL = """
import os, random, sys, tempfile, threading, time
sys.path.insert(0, {tests!r})
from signature_kernels import attend

def record(word):
    with open(__file__ + ".log", "a") as log:
        print(word, file=log)

record("import")
random.seed(1)
calls = []
{at_import}

def attention(q, k, v):
    if not calls:
        record(f"worker:{{os.getpid()}}")
        assert random.random() == random.Random(1).random()
    calls.append(q.shape)
    assert {still_holds}
    if q.shape[1] > 2:
        print("last words")
        sys.exit(7)
    return attend(q, k, v)
"""


@pytest.mark.parametrize(
    ("at_import", "still_holds", "is_forked"),
    [
        (
            "folder = tempfile.TemporaryDirectory(dir=os.path.dirname(__file__))",
            "os.path.isdir(folder.name)",
            True,
        ),
        (
            "threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
            "threading.active_count() > 2",
            False,
        ),
        ("file = open(__file__, 'rb', 0)", "file.read(1) and file.tell() == len(calls)", False),
        ("import mmap; shared = mmap.mmap(-1, 1)", "shared", False),
    ],
)
def test_each_worker_is_as_a_new_process(command, tmp_path, at_import, still_holds, is_forked):
    file = tmp_path / "kernel.py"
    tests = str(Path(__file__).parent)
    file.write_text(KERNEL.format(tests=tests, at_import=at_import, still_holds=still_holds))
    status, text = command(
        f"attncheck verify {file}:attention --no-probe --declare domain= --cases 1 "
        "--property accuracy --where 'tq=4,3 tk=tq b=1 hq=1 d=16 dv=d dtype=fp32'"
    )
    assert status == 1
    assert "exited with status 7" in text
    assert "last words" in text
    assert "AssertionError" not in text
    log = Path(f"{file}.log").read_text().split()
    workers = [word.partition(":")[2] for word in log if word != "import"]
    assert len(set(workers)) == len(workers) > 1
    assert log.count("import") == 1 if is_forked else log.count("import") > len(workers)
    assert not any(Path("/proc", pid).exists() for pid in workers)
