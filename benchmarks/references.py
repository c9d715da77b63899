"""Times the softmax reference beside PyTorch's fp64 attention on the same cores.

python benchmarks/references.py build/time_reference
"""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Callable


def time_reference(
    timer: str, case: str, threads: int, *, bounds: bool, repeats: int
) -> dict[str, float]:
    """What time_reference prints: the best run's seconds, and the peak memory."""
    command = [timer, case, str(threads), "bounds" if bounds else "values", str(repeats)]
    figures: dict[str, float] = json.loads(subprocess.check_output(command))
    return figures


def best_seconds(run: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return min(once() for _ in range(repeats))


def time_pytorch(backend: str, size: argparse.Namespace) -> float:
    """Forward and backward in fp64."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.set_num_threads(size.threads)
    q, k, v, do = (
        torch.randn(1, size.hq, tokens, size.d).double()
        for tokens in (size.tq, size.tk, size.tk, size.tq)
    )
    inputs = [x.requires_grad_() for x in (q, k, v)]

    def run() -> object:
        o = torch.nn.functional.scaled_dot_product_attention(*inputs)
        return torch.autograd.grad(o, inputs, do)

    with sdpa_kernel(getattr(SDPBackend, backend)):
        return best_seconds(run, size.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timer", help="the executable time_reference")
    defaults = {"hq": 32, "tq": 2001, "tk": 4001, "d": 128, "repeats": 3}
    for name, default in {**defaults, "threads": len(os.sched_getaffinity(0))}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    size = parser.parse_args()
    case = f"softmax_attention hq={size.hq} tq={size.tq} tk={size.tk} d={size.d} dtype=bf16"
    print(f"{case}, forward and backward, {size.threads} threads, best of {size.repeats}\n")
    print("| reference | seconds | MiB beyond tensors | PyTorch in fp64 | seconds | speed-up |")
    print("|---|--:|--:|---|--:|--:|", flush=True)
    for name, bounds, peer, backend in (
        ("with bounds", True, "math", "MATH"),
        ("values alone", False, "fused", "FLASH_ATTENTION"),
    ):
        own = time_reference(size.timer, case, size.threads, bounds=bounds, repeats=size.repeats)
        seconds = time_pytorch(backend, size)
        print(
            f"| {name} | {own['seconds']:.2f} | {own['beyond_tensors_mib']:.0f} "
            f"| {peer} | {seconds:.2f} | {seconds / own['seconds']:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
