"""Runs a script's findings, each in a process of its own, since a CUDA error spoils the next."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch


def isolated(name):
    done = subprocess.run([sys.executable, sys.argv[0], name], capture_output=True, text=True)
    errors = [line.strip() for line in done.stderr.splitlines() if "Error" in line]
    errors = [line for line in errors if not line.startswith("Search for")]  # CUDA's advice
    ending = [f"exit status {done.returncode} {' '.join(errors[-1:])}"] if done.returncode else []
    print(f"{name}: {' then '.join(done.stdout.splitlines() + ending)}\n", end="", flush=True)


def main(findings):
    names = sys.argv[1:] or list(findings)
    if len(names) == 1:
        torch.manual_seed(0)
        findings[names[0]]()
        return
    print(torch.__version__, torch.backends.cudnn.version(), torch.cuda.get_device_name())
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(isolated, names))
