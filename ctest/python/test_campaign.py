"""Campaigns on a real Ray cluster on loopback, whose workers get killed."""

import contextlib
import importlib
import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy_kernels
import pytest

import attncheck
from attncheck import _campaign
from attncheck._campaign import cluster as _cluster
from attncheck._campaign import shard as _shard
from attncheck._campaign.cluster import Needs, share_of

NARROW = "--no-probe --dtype fp32 --property accuracy --where 'tq<=20 tk<=20 d<=16' --cases 24"
FEW = {
    "cases": 6,
    "properties": ["accuracy"],
    "where": "tq<=20 tk<=20 d<=16",
    "dtypes": ["fp32"],
    "framework": "numpy",
}
# While the file `hold` exists, a call says which process it is in, and waits.
KERNEL = f"""
import os, pathlib, sys, time
sys.path.append({str(Path(__file__).parent)!r})
import numpy_kernels
here = pathlib.Path(__file__).parent
calls = 0
flaw = os.environ.get("FLAW")
if flaw == "import":
    import absent_on_this_node

def right(q, k, v):
    global calls
    if flaw == "late import":
        import absent_until_called
    if flaw == "raise":
        raise RuntimeError("no compiler on this node")
    calls += 1
    while calls == 3 and (here / "hold").exists():
        (here / f"held-{{os.getpid()}}").touch()
        time.sleep(0.05)
    return numpy_kernels.right(q, k, v)

def without_gpus(q, k, v):
    return numpy_kernels.right(q, k, v) * (os.environ.get("CUDA_VISIBLE_DEVICES") == "")

BLOCK = 64

def configured(q, k, v):
    return numpy_kernels.right(q, k, v) * (BLOCK != 32 or os.environ.get("TILES") != "wide")

def wrong(q, k, v):
    return 2 * numpy_kernels.right(q, k, v)
"""


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


@pytest.fixture(scope="module")
def home():
    """A home folder for Ray. Ray reads the environment as it is imported, which must be later."""
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # stay on loopback
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        # Without this file, Ray asks the clouds' metadata servers where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield home


@pytest.fixture(scope="module")
def address(home):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"--port={port} --temp-dir={home} --num-cpus=2 --num-gpus=0 --disable-usage-stats"
    flags += " --include-dashboard=false --object-store-memory=100000000"
    head = subprocess.Popen(
        [Path(sys.executable).with_name("ray"), "start", "--head", "--block", *flags.split()],
        env=os.environ | {"HOME": home, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        assert any("Ray runtime started" in line for line in head.stdout)
        yield f"127.0.0.1:{port}"
    finally:
        head.terminate()
        head.communicate()


@pytest.fixture
def cluster(home, monkeypatch):
    """A cluster whose head takes no shard. `add(NAME=value)` gives it a node with that setting."""
    monkeypatch.setenv("HOME", home)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")

    def add(**environment):
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            return cluster.add_node()

    with tempfile.TemporaryDirectory() as scratch:
        monkeypatch.setenv("RAY_TMPDIR", scratch)
        cluster = importlib.import_module("ray.cluster_utils").Cluster()
        cluster.add = add
        try:
            cluster.add_node(num_cpus=0, include_dashboard=False)
            assert cluster.address.startswith("127.0.0.1:")
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture
def kernels(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNEL)
    return tmp_path / "kernels.py"


def lines_of(*folders):
    text = "".join((folder / "results.jsonl").read_text() for folder in folders)
    return sorted(text.splitlines())


def status_of(pid):
    """A process's state and its parent."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return state, int(parent)
    return "Z", 0


def interrupted(command, line, folder, generations):
    """Runs the line, and kills an ancestor of a kernel's process in the middle of a shard."""
    (folder / "hold").touch()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(command, line)
        try:
            held = wait_for(lambda: running.done() or next(folder.glob("held-*"), None))
            assert held is not True, running.result()
            family = [int(held.name.removeprefix("held-"))]
            for _ in range(generations):
                family.append(status_of(family[-1])[1])
            name = Path(f"/proc/{family[-1]}/cmdline").read_text()
            os.kill(family[-1], signal.SIGKILL)
            wait_for(lambda: all(status_of(pid)[0] == "Z" for pid in family))
        finally:
            (folder / "hold").unlink()
        return name, *running.result()


@pytest.mark.parametrize(("generations", "victim"), [(2, "ray::"), (1, "verify")])
def test_a_killed_shard_runs_again(address, command, kernels, tmp_path, generations, victim):
    same = f"{kernels}:right {NARROW} --timeout 10m"
    assert command(f"attncheck verify {same} --out {tmp_path}/whole")[0] == 0
    line = f"attncheck campaign {same} --shards 3 --address {address} --out {tmp_path}/split"
    killed, status, text = interrupted(command, line, tmp_path, generations)
    assert victim in killed
    assert status == 0, text
    assert len(lines_of(tmp_path / "whole")) == 24
    assert lines_of(*tmp_path.glob("split/shard-*")) == lines_of(tmp_path / "whole")
    tolerances = [(tmp_path / run / "tolerances.csv").read_text() for run in ("whole", "split")]
    assert tolerances[0] == tolerances[1]


def test_a_lost_shard_is_named_and_no_pass(address, command, kernels, tmp_path):
    line = f"attncheck campaign {kernels}:right {NARROW} --timeout 10m --shards 3 --retries 0"
    line += f" --address {address} --out {tmp_path}/out"
    _, status, text = interrupted(command, line, tmp_path, 2)
    (lost,) = [i for i in (1, 2, 3) if not (tmp_path / f"out/shard-{i}").exists()]
    assert status == 3
    assert f"shard {lost} has no results: WorkerCrashedError" in text
    assert f"missing shard: {lost}/3" in text


def test_a_failure_that_every_shard_finds_is_shown_once(address, command, kernels, tmp_path):
    line = f"attncheck campaign {kernels}:wrong {NARROW} --shards 3 --address {address}"
    status, text = command(f"{line} --out {tmp_path}/out")
    assert status == 1
    shrunk = [x for x in lines_of(*tmp_path.glob("out/shard-*")) if "failure" in json.loads(x)]
    assert len(shrunk) == 3
    assert text.count("attncheck repro") == 1, text


def test_the_shards_of_broken_nodes_go_to_the_others(cluster, command, kernels, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/sitecustomize.py").write_text(
        "import sys; sys.modules['attncheck'] = None"
    )
    flaws = {
        "absent_on_this_node": {"FLAW": "import"},
        "absent_until_called": {"FLAW": "late import"},
        "no compiler on this node": {"FLAW": "raise"},
        "which is no file": {"ATTNCHECK_EXECUTABLE": str(tmp_path / "absent")},
        "'attncheck' is not a package": {"PYTHONPATH": str(tmp_path / "elsewhere")},
    }
    for environment in [*flaws.values(), {}]:
        cluster.add(**environment)
    rest = f"{NARROW} --shards 8 --address {cluster.address} --out {tmp_path}/out"
    status, text = command(f"attncheck campaign {kernels}:right {rest}")
    assert status == 0, text
    assert text.count("another node is tried") == len(flaws), text
    assert all(cause in text for cause in flaws), text
    outcomes = [json.loads(line)["outcome"] for line in lines_of(*tmp_path.glob("out/shard-*"))]
    assert outcomes == ["pass"] * 24
    status, text = command(f"attncheck campaign plane {rest}")
    assert (status, "did you mean" in text) == (2, True), text


def test_it_waits_for_a_node_when_only_broken_ones_are_left(cluster, kernels, tmp_path):
    cluster.add(FLAW="raise")
    sound = cluster.add()
    (tmp_path / "hold").touch()
    line = f"campaign {kernels}:right {NARROW} --timeout 10m --shards 3 --out {tmp_path}/out"
    words = [sys.executable, "-m", "attncheck", *shlex.split(line), f"--address={cluster.address}"]
    with subprocess.Popen(["timeout", "180", *words], stderr=subprocess.PIPE, text=True) as run:
        assert any("another node is tried" in news for news in run.stderr)
        wait_for(lambda: next(tmp_path.glob("held-*"), None))
        cluster.remove_node(sound)
        assert any("waiting for a node" in news for news in run.stderr)
        (tmp_path / "hold").unlink()
        cluster.add()
        assert run.wait() == 0
    outcomes = [json.loads(line)["outcome"] for line in lines_of(*tmp_path.glob("out/shard-*"))]
    assert outcomes == ["pass"] * 24


def test_a_kernel_that_refuses_everything_has_its_refusals_reported(address, tmp_path):
    def never(q, k, v):
        raise attncheck.Unsupported("not today")

    result = attncheck.campaign(never, shards=2, out=tmp_path, address=address, domain="", **FEW)
    assert (result.verdict, result.counts) == ("unchecked", {"unsupported": 6})
    assert "not today" in result.report


def test_a_kernel_that_vanishes_midway_costs_only_the_later_shards(tmp_path, monkeypatch):
    words = ["plain", "--device=host", "--cases=8", "--property=accuracy"]

    def run_shards(*_):
        yield _shard.run_shard(["--shard=1/2", *words], 1, None, [], {})
        yield _shard.run_shard(["--shard=2/2", "gone.so"], 2, None, [], {})

    monkeypatch.setattr(_campaign, "run_shards", run_shards)
    result = attncheck.campaign("plain", shards=2, out=tmp_path)
    assert (result.verdict, result.counts["pass"]) == ("unchecked", 4)
    assert "missing shard: 2/2" in result.report


def test_an_earlier_campaign_is_kept_but_stands_for_no_later_one(address, command, tmp_path):
    rest = f"--cases 8 --property accuracy --address {address} --out {tmp_path}"
    assert command(f"attncheck campaign plain --shards 3 {rest}")[0] == 0
    before = lines_of(*tmp_path.glob("shard-*"))
    (tmp_path / "shard-2/notes.txt").touch()
    status, text = command(f"attncheck campaign plane --shards 2 {rest}")
    assert (status, "did you mean" in text) == (2, True), text
    status, text = command(f"attncheck campaign plain --shards 2 --device cuda {rest}")
    assert (status, "no node of the cluster has" in text) == (3, True), text
    assert command(f"attncheck report {tmp_path}")[0] != 0
    assert not list(tmp_path.rglob("junit.xml"))
    assert lines_of(*tmp_path.glob("earlier/1/shard-*")) == before
    assert command(f"attncheck campaign plain --shards 3 {rest}")[0] == 0
    assert lines_of(*tmp_path.glob("shard-*")) == before
    assert (tmp_path / "shard-2/notes.txt").exists()
    assert not (tmp_path / "earlier").exists()


@pytest.mark.parametrize(
    ("name", "marked"), [("report.md", False), ("junit.xml", True), ("shard-1/run.json", True)]
)
def test_a_file_that_no_campaign_wrote_is_not_replaced(tmp_path, monkeypatch, name, marked):
    monkeypatch.setattr(_campaign, "run_shards", lambda *_: pytest.fail("the campaign started"))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("the user's")
    if marked:
        (tmp_path / ".campaign").touch()
    with pytest.raises(attncheck.UsageError, match=name.partition("/")[0]):
        attncheck.campaign("plain", shards=1, out=tmp_path)
    assert (tmp_path / name).read_text() == "the user's"


def test_refusals_that_need_no_cluster(command, tmp_path):
    (tmp_path / "shard-1").mkdir()
    line = f"attncheck campaign plain --shards 2 --out {tmp_path}"
    status, text = command(line)
    assert (status, "not a campaign's" in text) == (2, True), text
    status, text = command(f"{line} --retrys 1")
    assert (status, "did you mean '--retries'" in text) == (2, True), text
    for slip, cause in [
        ("--cases many", "give a whole number"),
        ("--property acuracy", "did you mean 'accuracy'"),
        ("--device gpu", "unknown device"),
        ("--gpus half", "give a number from 0 to 1"),
        ("--gpus 0 --device cuda", "runs on the host"),
        ("--gpus 2", "give a number from 0 to 1"),
        ("--shard 1/2", "did you mean '--shards'"),
    ]:
        status, text = command(f"{line} {slip}")
        assert (status, cause in text) == (2, True), text
    with pytest.raises(attncheck.UsageError, match="shards"):
        attncheck.campaign("plain", shards=0, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_function_from_python(address, tmp_path):
    (tmp_path / "lambda.pickle").write_text("the user's")
    result = attncheck.campaign(
        lambda q, k, v: 2 * numpy_kernels.right(q, k, v),
        shards=2,
        out=tmp_path,
        address=address,
        **FEW,
    )
    assert result.verdict == "fail"
    assert result.counts.total() == 6
    (failure,) = result.failures
    (pickled,) = tmp_path.glob("*/lambda.pickle")
    assert str(pickled) in failure.reproduce
    assert (tmp_path / "lambda.pickle").read_text() == "the user's"


def test_the_shards_run_what_the_caller_has_set_up(address, kernels, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(kernels.rename(tmp_path / "set_up_kernels.py").stem)
    monkeypatch.setattr(module, "BLOCK", 32)
    monkeypatch.setenv("TILES", "wide")
    out = tmp_path / "out"
    assert attncheck.campaign(module.configured, shards=1, out=out, address=address, **FEW).failures


def test_a_shard_that_is_given_no_gpu_sees_none(address, command, kernels, tmp_path):
    line = f"attncheck campaign {kernels}:without_gpus {NARROW} --shards 1 --gpus 0"
    status, text = command(f"{line} --address {address} --out {tmp_path}/out")
    assert status == 0, text


def test_a_running_campaign_keeps_others_out_and_leaves_nothing_when_killed(
    address, command, kernels, tmp_path
):
    (tmp_path / "hold").touch()
    line = f"campaign {kernels}:right {NARROW} --timeout 10m --shards 1 --address {address}"
    line += f" --out {tmp_path}/out"
    with subprocess.Popen([sys.executable, "-m", "attncheck", *shlex.split(line)]) as run:
        try:
            worker = int(wait_for(lambda: next(tmp_path.glob("held-*"), None)).name[len("held-") :])
            runner = status_of(worker)[1]
            flag = Path(f"/proc/{runner}/cmdline").read_text().split("\0")[2]
            scratch = Path(flag.removeprefix("--out="))
            assert scratch.is_dir()
            status, text = command(f"attncheck {line} --seed 1")
            assert (status, "another attncheck is writing" in text) == (2, True), text
        finally:
            run.kill()
    wait_for(lambda: status_of(worker)[0] == status_of(runner)[0] == "Z" and not scratch.exists())
    wait_for(lambda: [path.name for path in (tmp_path / "out").iterdir()] == [".campaign"])


def test_the_failures_from_python_are_those_of_the_report(address, kernels, tmp_path):
    out = tmp_path / "out"
    # Unshrunk, each shard's case is another.
    result = attncheck.campaign(
        f"{kernels}:wrong", shards=2, out=out, address=address, shrink_time=0, **FEW
    )
    found = [json.loads(line) for line in lines_of(*out.glob("shard-*"))]
    assert len({line["failure"]["reproduce"] for line in found if "failure" in line}) > 1
    (failure,) = result.failures
    assert failure.reproduce in result.report


def test_a_closure_finds_its_modules_in_the_working_dir(address, tmp_path, monkeypatch):
    import ray  # after `home`

    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(numpy_kernels.__file__, project / "shipped_kernels.py")
    monkeypatch.syspath_prepend(project)
    right = importlib.import_module("shipped_kernels").right
    ray.init(address=address, runtime_env={"working_dir": str(project)})

    def run_shards(*arguments):
        shutil.rmtree(project)  # as on another node, only Ray's copy is there
        return _cluster.run_shards(*arguments)

    monkeypatch.setattr(_campaign, "run_shards", run_shards)
    try:
        result = attncheck.campaign(
            lambda q, k, v: right(q, k, v), shards=1, out=tmp_path / "out", **FEW
        )
    finally:
        ray.shutdown()
    assert (result.verdict, result.counts.total()) == ("pass", 6), result


def test_a_shard_gets_a_gpu_and_its_part_of_the_cores():
    nodes = [{"CPU": 4}, {"CPU": 96, "GPU": 8}, {"CPU": 16, "GPU": 1}]
    assert share_of(nodes, Needs()) == (12, 1)
    assert share_of(nodes, Needs(gpus=0.25)) == (3, 0.25)
    assert share_of(nodes, Needs(cpus=32)) == (32, 1)
    assert share_of(nodes, Needs(device="host")) == (1, 0)
    assert share_of(nodes[:1], Needs()) == (1, 0)


def test_a_python_without_the_dependencies_is_no_failed_kernel(command, tmp_path, monkeypatch):
    venv.create(tmp_path)
    monkeypatch.setenv("ATTNCHECK_PYTHON", str(tmp_path / "bin/python"))
    status, text = command(f"attncheck campaign plain --shards 2 --out {tmp_path}/out")
    assert (status, text) == (3, "error: ModuleNotFoundError: No module named 'numpy'\n")
