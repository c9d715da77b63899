"""Autotuned Triton kernels that copy a right result, for Triton's interpreter."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.libdevice import tanh
from triton.runtime.errors import OutOfResources


def too_large(arguments):
    raise OutOfResources(2, 1, "shared memory")


def copy(source, target, n, BLOCK: tl.constexpr, GAIN: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + i, GAIN * tl.load(source + i, i < n), i < n)


def attention_with(*configs, **keywords):
    tuned = triton.autotune(list(configs), key=[], **keywords)(triton.jit(copy))

    def attention(q, k, v):
        assert q.shape[2] == k.shape[2]
        scores = torch.einsum("bthd,bshd->bhts", q.double(), k.double()) * q.shape[3] ** -0.5
        exact = torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v.double()).float().contiguous()
        o, n = torch.empty_like(exact), exact.numel()
        tuned[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](exact, o, n)
        return o

    return attention


RIGHT = triton.Config({"BLOCK": 4096, "GAIN": 1})
WRONG = triton.Config({"BLOCK": 2048, "GAIN": 2})
UNFIT = triton.Config({"BLOCK": 8192, "GAIN": 3}, pre_hook=too_large)

wrong_in_the_last = attention_with(RIGHT, UNFIT, RIGHT, WRONG)
wrong_where_pruned = attention_with(
    WRONG, UNFIT, RIGHT, prune_configs_by={"early_config_prune": lambda all, *_, **__: all[1:]}
)


@triton.jit
def add(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(y + at, at < n) + tl.load(x + at, at < n), at < n)


def _accumulating(**hooks):
    configs = [triton.Config({"BLOCK": block}) for block in (1024, 2048)]
    tuned = triton.autotune(configs, key=[], **hooks)(add)

    def attention(q, k, v):
        q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
        o = torch.softmax(q @ k.mT / q.shape[3] ** 0.5, -1) @ v
        o = o.transpose(1, 2).float().contiguous()
        total = torch.zeros_like(o)
        tuned[lambda meta: (triton.cdiv(o.numel(), meta["BLOCK"]),)](o, total, o.numel())
        return total

    return attention


resets_its_sum = _accumulating(reset_to_zero=["y"])
forgets_to_reset = _accumulating()


def doubles_in_its_dtype(q, k, v):
    o = resets_its_sum(q, k, v).to(q.dtype) / 2
    add[(triton.cdiv(o.numel(), 1024),)](o.clone(), o, o.numel(), 1024)
    return o


@triton.jit
def stumble(x, HOW: tl.constexpr):
    for i in range(2):
        if HOW == "casts_an_index":
            tl.load(x + i.to(tl.int64))
        elif HOW == "has_assembly":
            tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.float32, True, 1)
        elif HOW == "has_libdevice":
            tl.store(x, tanh(tl.load(x)))
        elif HOW == "has_cudas_libdevice":
            tl.store(x, cuda_libdevice.tanh(tl.load(x)))
        elif HOW == "casts_to_bf16":
            tl.store(x, (tl.load(x).to(tl.bfloat16) * 2).to(tl.float32) / 2)
        elif HOW == "misspells_an_argument":
            tl.sum(tl.load(x + tl.arange(0, 1)), axes=0)
        else:
            tl.load(x).no_such_method()


def _stumbling(how):
    def attention(q, k, v):
        o = resets_its_sum(q, k, v)
        stumble[(1,)](o, how)
        return o

    return attention


casts_an_index = _stumbling("casts_an_index")
has_assembly = _stumbling("has_assembly")
has_libdevice = _stumbling("has_libdevice")
has_cudas_libdevice = _stumbling("has_cudas_libdevice")
casts_to_bf16 = _stumbling("casts_to_bf16")
misspells_an_argument = _stumbling("misspells_an_argument")
has_a_typo = _stumbling("has_a_typo")
