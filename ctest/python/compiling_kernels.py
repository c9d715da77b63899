"""Kernels that compile, without a GPU. Each compilation adds a line to the file $COMPILE_LOG."""

import functools
import os
import sys
import threading
import types

import numpy as np
from numpy_kernels import right


def log(line):
    with open(os.environ["COMPILE_LOG"], "a") as file:
        print(line, file=file)


class JitSpec:
    """Stands in for FlashInfer's class of that name."""

    def __init__(self, name):
        self.name = name

    def build_and_load(self):
        ahead = threading.current_thread() is not threading.main_thread()
        log(self.name + " ahead" * ahead)
        return right


sys.modules["flashinfer.jit.core"] = types.SimpleNamespace(JitSpec=JitSpec)


@functools.cache
def module(*keys):
    return JitSpec("_".join(map(str, keys))).build_and_load()


def by_dtype_and_head_dim(q, k, v, causal, scale):
    assert q.dtype == k.dtype == v.dtype and q.shape[3] == v.shape[3]
    return module(q.dtype, q.shape[3])(q, k, v, causal, scale)


def by_lengths_too(q, k, v, causal, scale):
    return module(q.dtype, q.shape[1::2], v.shape[1::2], causal)(q, k, v, causal, scale)


def wrong_in_one_module(q, k, v, causal, scale):
    return by_dtype_and_head_dim(q, k, v, causal, scale) * (1 + (q.shape[3] == 128))


def wrong_and_quick_to_compile(q, k, v):
    """Passes for Triton, whose failures may compile more."""
    sys.modules["attncheck._worker.compilation"]._compiler = lambda: "triton"
    return module(q.dtype, q.shape[1], k.shape[1])(q, k, v) * (1 + (k.shape[1] > 20))


def by_heads_and_quick_to_compile(q, k, v, causal, scale):
    sys.modules["attncheck._worker.compilation"]._compiler = lambda: "triton"
    return module(q.dtype, q.shape[2:], v.shape[2:])(q, k, v, causal, scale)


def needs_alignment_by_itself(q, k, v, causal, scale):
    aligned = all(x.ctypes.data % 16 == 0 for x in (q, k, v))
    return right(q, k, v, causal, scale) * (1 if aligned else 2)


def needs_alignment_for_flashinfer(q, k, v, causal, scale):
    module(q.dtype)
    return needs_alignment_by_itself(q, k, v, causal, scale)


def lacks_a_tile_size(q, k, v, causal, scale):
    if causal:
        {"bfloat16": 64, "float32": 32}[q.dtype.name]
    return by_dtype_and_head_dim(q, k, v, causal, scale)


def dies_in_dry_calls(q, k, v):
    try:
        return module(q.dtype)(q, k, v)
    except Exception:
        os._exit(1)


def packed_paged_and_causal(q, k, v, cu_seqlens_q, seqused_k, block_table, causal):
    assert causal
    starts, o = cu_seqlens_q.tolist(), np.empty((*q.shape[:2], v.shape[3]), q.dtype)
    for i, length in enumerate(seqused_k.tolist()):
        keys, values = (np.concatenate([x[:1, :0][0], *x[block_table[i]]])[:length] for x in (k, v))
        rows = slice(starts[i], starts[i + 1])
        o[rows] = right(q[None, rows], keys[None], values[None], causal)[0]
    return o
