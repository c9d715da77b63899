"""Times a step of a real model with and without attncheck.watch. It needs transformers.

python benchmarks/watch.py [MODEL] [--batch 2] [--tokens 256] [--dtype bfloat16] [--device cpu]
"""

import argparse
import os
import time

import torch
import transformers

import attncheck


def clocks():
    """The wall time, and the CPU time of this process and the children that have ended."""
    return time.perf_counter(), sum(os.times()[:4])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    model.to(options.device)
    torch.manual_seed(0)
    ids = torch.randint(1000, (options.batch, options.tokens)).to(options.device)

    def step():
        model.zero_grad()
        model(ids, labels=ids).loss.backward()
        next(model.parameters()).grad.sum().item()  # waits for the device

    def watched():
        with attncheck.watch(quiet=True) as seen:
            step()
        print(*str(seen).rpartition("\n\n")[2].splitlines(), sep="\n")

    step()
    for name, run in (("plain", step), ("watched", watched)):
        before = clocks()
        run()
        wall, cpu = (end - start for start, end in zip(before, clocks(), strict=True))
        print(f"{name}: {wall:.2f} s, {cpu:.2f} s of CPU")


if __name__ == "__main__":
    main()
