"""Outside the checkout, a wheel and a git URL each give a command and a package that work."""

import os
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
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=ROOT)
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


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(
    ("processor", "folder"), [("qemu64", "lib"), ("Haswell", "lib/glibc-hwcaps/x86-64-v3")]
)
def test_each_processor_gets_its_own_references(installed, run, tmp_path, processor, folder):
    (executable,) = installed.glob("lib/*/site-packages/attncheck/bin/attncheck")
    assert (executable.parents[1] / "lib/glibc-hwcaps/x86-64-v4/libattncheck_numerics.so").exists()
    traced = ["-E", "LD_DEBUG=bindings", "-E", "LD_DEBUG_OUTPUT=loader"]
    words = ["verify", "plain", "cosine", "chunk_gla", "--cases=4", "--property=accuracy"]
    printed = run("qemu-x86_64", "-cpu", processor, *traced, executable, *words, cwd=tmp_path)
    assert printed.count("PASS") == 3
    bindings = "".join(log.read_text() for log in tmp_path.glob("loader.*"))
    assert re.search(rf"/{folder}/libattncheck_numerics.so.*attncheck\d+find_operator", bindings)
