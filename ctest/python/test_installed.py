"""Outside the checkout, a wheel and a git URL each give a command and a package that work."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USER_TEST = """
import torch, attncheck
from pytorch_attention import attention

def test_right(check_kernel):
    assert "site-packages" in attncheck.__file__
    check_kernel(lambda q, k, v: attention(q, k, v), domain="", cases=8, device="host")

def test_wrong():
    case = "softmax_attention tq=9 d=32"
    result = attncheck.repro(lambda q, k, v: 2 * attention(q, k, v), case, in_process=True)
    assert result.verdict == "fail"

def test_tensors():
    q, k, v = torch.randn(3, 1, 9, 2, 32)
    attncheck.assert_close("softmax_attention", dict(q=q, k=k, v=v), dict(o=attention(q, k, v)))
"""
x86_64 = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has levels")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("builds")
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("ATTNCHECK", "PYTHONPATH"))
    }
    defines = ["ATTNCHECK_CUDA=OFF", "CMAKE_CXX_COMPILER_LAUNCHER=ccache"]
    defines += filter(None, [os.environ.get("SKBUILD_CMAKE_DEFINE")])
    # With each build folder inside its source, ccache gives the second build the first's objects.
    environment = inherited | {
        "TMPDIR": str(scratch),
        "CCACHE_BASEDIR": str(scratch),
        "CCACHE_NOHASHDIR": "1",
        "SKBUILD_BUILD_DIR": "build",
        "SKBUILD_CMAKE_DEFINE": ";".join(defines),
    }

    def run(*words, cwd):
        done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, run, tmp_path_factory):
    """A new environment with the package, which borrows pip, PyTorch and the rest from this one."""
    folder = tmp_path_factory.mktemp(request.param)
    target = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        released = "-Ccmake.define.ATTNCHECK_EVERY_PROCESSOR=ON"
        run(sys.executable, "-m", "build", "--no-isolation", released, "--outdir", folder, cwd=ROOT)
        (target,) = folder.glob("attncheck-*-py3-none-linux_*.whl")
    venv.create(folder / "env")
    (packages,) = folder.glob("env/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "env/bin/python"
    run(python, "-m", "pip", "install", "--no-index", "--no-build-isolation", target, cwd=folder)
    return folder / "env"


def test_the_main_job_runs(installed, run, tmp_path):
    python, command = installed / "bin/python", installed / "bin/attncheck"
    assert "PASS torch:math" in run(command, "verify", "torch:math", "--cases=21", cwd=tmp_path)
    example = "pytorch_attention.py"
    (tmp_path / example).write_text((ROOT / "examples" / example).read_text())
    (tmp_path / "test_user.py").write_text(USER_TEST)
    assert "3 passed" in run(python, "-m", "pytest", "test_user.py", cwd=tmp_path)


def levels_in(installed):
    return sorted(x.name for x in installed.glob("lib/*/site-packages/attncheck/lib/*/x86-64-*"))


@x86_64
def test_a_release_serves_every_processor_and_another_build_this_one(installed, run, tmp_path):
    loader = run("/lib64/ld-linux-x86-64.so.2", "--help", cwd=tmp_path)
    best = re.findall(r"(x86-64-v[34]) \(supported", loader)[:1]
    released = installed.parent.name.startswith("wheel")
    assert levels_in(installed) == (["x86-64-v3", "x86-64-v4"] if released else best)


@x86_64
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(("processor", "level"), [("qemu64", None), ("Haswell", "x86-64-v3")])
def test_each_processor_gets_references_that_it_can_run(installed, run, tmp_path, processor, level):
    (executable,) = installed.glob("lib/*/site-packages/attncheck/bin/attncheck")
    folder = f"lib/glibc-hwcaps/{level}" if level in levels_in(installed) else "lib"
    traced = ["-E", "LD_DEBUG=bindings", "-E", "LD_DEBUG_OUTPUT=loader"]
    words = ["verify", "plain", "cosine", "chunk_gla", "--cases=4", "--property=accuracy"]
    printed = run("qemu-x86_64", "-cpu", processor, *traced, executable, *words, cwd=tmp_path)
    assert printed.count("PASS") == 3
    bindings = "".join(log.read_text() for log in tmp_path.glob("loader.*"))
    assert re.search(rf"/{folder}/libattncheck_numerics.so.*attncheck\d+find_operator", bindings)
