"""A kernel that is right until its process is given state that cannot be sent to a worker."""

import contextlib
import ctypes
import functools
import os
import random
import sys
import threading

import numpy as np
from numpy_kernels import right

local = threading.local()
tables = {}
callers = set()
loaded = False
library = None


@functools.cache
def _remembered(width):
    return np.ones(1)


def _variable_of_c():
    """One that is 1 in a new process."""
    return ctypes.c_int.in_dll(ctypes.CDLL(None), "opterr")


def attention(q, k, v):
    global loaded, library
    if not loaded:
        library = np.ones(1)
        loaded = True
    if "a table" not in tables:
        tables["a table"] = np.ones(1)
    if vars(local).get("crashes"):
        ctypes.string_at(0)
    factors = [_variable_of_c().value, _remembered(q.shape[3]), library, tables["a table"]]
    return right(q, k, v) * vars(local).get("factor", 1) * functools.reduce(np.multiply, factors)


def draws_numbers(q, k, v):
    callers.add(os.getpid())
    random.random()
    np.random.random()
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(5)
    return right(q, k, v)


def _set(factor, state):
    if state == "a C variable":
        _variable_of_c().value = factor
    elif state == "an lru_cache":
        _remembered(8).fill(factor)
    elif state == "a table for one head dim":
        _remembered(256).fill(factor)
    elif state == "a thread-local":
        local.factor = factor
    elif state == "a cache that it fills":
        tables["a table"] = np.full(1, factor)
    else:
        globals().update(loaded=True, library=np.full(1, factor))


SPOILERS = ("a C variable", "an lru_cache", "a thread-local", "a cache that it fills", "a flag")


@contextlib.contextmanager
def spoilt(state):
    _set(2, state)
    try:
        yield
    finally:
        _set(1, state)
