"""Times the linear family's references beside FLA's plain PyTorch loops, on the CPU.

python benchmarks/recurrent_references.py build/time_reference [OPERATOR ...]

Both run forward and backward. The references work in fp64, give bounds, and use all cores. The
loops work in fp32 and give none. The first of them tries several thread counts, and all get its
best. They take each token by slicing, whose gradient fills a whole tensor, so their time grows as
t². The column `linear` leaves most of that out: it is 16 times their time at a 16th of the length.
"""

import argparse
import ctypes
import importlib.util
import json
import os
import runpy
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

HEADS, WIDTH, SLOTS = 4, 128, 64
Peer = tuple[Callable[..., Any], list[torch.Tensor]]


def fla(module: str, name: str) -> Any:
    """Loads one file of the installed package, whose own import would load every Triton kernel."""
    spec = importlib.util.find_spec("fla")
    if spec is None or not spec.submodule_search_locations:
        raise SystemExit("FLA is missing: pip install fla-core")
    path = Path(spec.submodule_search_locations[0], "ops", *module.split(".")).with_suffix(".py")
    return runpy.run_path(str(path))[name]


def peers(tokens: int) -> dict[str, Peer]:
    """FLA has no loop for retention or ssd, but both are simple_gla with gates of their own."""
    rows = (1, tokens, HEADS, WIDTH)
    q, v, k = torch.randn(rows), torch.randn(rows), F.normalize(torch.randn(rows), dim=-1)
    g, beta, slots = -torch.rand(rows) / 32, torch.rand(rows[:3]), torch.rand(*rows[:3], SLOTS)
    by_head = g[..., 0]
    gamma = torch.log1p(-torch.exp2(-5.0 - torch.arange(HEADS))).expand(rows[:3])
    simple = fla("simple_gla.naive", "naive_recurrent_simple_gla")

    def heads_first(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return [x.transpose(1, 2) for x in tensors]

    def ssd(*given: torch.Tensor) -> Any:
        x, dt, a, b, c = given
        return simple(c.expand(rows), b.expand(rows), x * dt[..., None], dt * a, 1.0)

    return {
        "linear_attention": (fla("linear_attn.naive", "naive_recurrent_linear_attn"), [q, k, v]),
        "retention": (lambda *x: simple(*x, gamma), [q, k, v]),
        "simple_gla": (simple, [q, k, v, by_head]),
        "gla": (fla("gla.naive", "naive_recurrent_gla"), [q, k, v, g]),
        "hgrn": (fla("hgrn.naive", "naive_recurrent_hgrn"), [v.flatten(2), g.flatten(2)]),
        "delta_rule": (
            fla("delta_rule.naive", "delta_rule_recurrence"),
            heads_first(q, k, v, beta),
        ),
        "gated_delta_rule": (
            fla("gated_delta_rule.naive", "naive_recurrent_gated_delta_rule"),
            [q, k, v, beta, by_head],
        ),
        "kda": (fla("kda.naive", "naive_recurrent_kda"), [q, k, v, g, beta]),
        "rwkv6": (
            fla("rwkv6.recurrent_naive", "naive_recurrent_rwkv6"),
            [*heads_first(q, k, v, g), torch.randn(HEADS, WIDTH)],
        ),
        "rwkv7": (
            fla("generalized_delta_rule.dplr.naive", "dplr_recurrence"),
            heads_first(q, k, v, -k, k * beta[..., None], g),
        ),
        "gsa": (fla("gsa.naive", "naive_recurrent_gsa"), [q, k, v, slots / 8, g[..., :SLOTS]]),
        "ssd": (ssd, [v, beta, by_head[0, 0], k[:, :, :1], q[:, :, :1]]),
    }


def peer_seconds(peer: Peer, threads: int) -> float:
    torch.set_num_threads(threads)
    function, tensors = peer
    inputs = [x.contiguous().clone().requires_grad_() for x in tensors]
    start = time.perf_counter()
    o = function(*inputs)[0]
    o.sum().backward()
    return time.perf_counter() - start


def keep_freed_memory() -> None:
    """Gives the loops the settings of malloc that the references have."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    for option, size in (
        (trim_threshold, 1 << 30),
        (top_pad, 64 << 20),
        (mmap_threshold, 32 << 20),
    ):
        ctypes.CDLL(None).mallopt(option, size)


def case_line(operator: str, tokens: int) -> str:
    if operator in ("hgrn", "selective_scan"):
        return f"{operator} t={tokens} d={HEADS * WIDTH}"
    # The timer refuses rows of zeros, as a beta of 0 gives, or a last gate that nothing follows.
    option = "beta_sigmoid" if "delta" in operator or operator == "kda" else "final_state"
    return f"{operator} h={HEADS} t={tokens} d={WIDTH} {option}=yes"


def our_seconds(timer: str, line: str, threads: int) -> float:
    command = [timer, line, str(threads), "bounds", "3"]
    return float(json.loads(subprocess.check_output(command))["seconds"])


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("timer", help="the time_reference executable")
    parser.add_argument("operators", nargs="*", help="by default all")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--peer-threads", type=int, nargs="+", default=[4, 8, cores])
    args = parser.parse_args()

    keep_freed_memory()
    full, short = peers(args.tokens), peers(args.tokens // 16)
    known = [*full, "selective_scan"]
    if unknown := set(args.operators) - set(known):
        parser.error(f"no operator {min(unknown)}; there are {', '.join(known)}")
    counts = sorted({min(count, cores) for count in args.peer_threads})
    print(f"t={args.tokens}, {HEADS} heads of {WIDTH}, {cores} cores, PyTorch {torch.__version__}")
    print(f"FLA's threads: the best of {counts}\n")
    print("| operator | reference, s | FLA, s | its threads | ratio | linear, s |")
    print("|---|---|---|---|---|---|")
    for operator in args.operators or known:
        ours = our_seconds(args.timer, case_line(operator, args.tokens), cores)
        cells = "no loop | | |"
        if operator in full:
            peer_seconds(short[operator], counts[0])  # to warm up
            theirs, threads = min((peer_seconds(full[operator], n), n) for n in counts)
            counts = [threads]
            linear = 16 * peer_seconds(short[operator], threads)
            cells = f"{theirs:.2f} | {threads} | {theirs / ours:.1f} | {linear:.2f}"
        print(f"| {operator} | {ours:.3f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
