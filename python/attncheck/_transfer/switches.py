"""The process-wide settings of PyTorch and JAX, which change what the same code computes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from attncheck._transfer.places import is_atom

# A switch's name, how it is read, and how it is set.
Switch = tuple[str, Callable[[], Any], Callable[[Any], object]]
# For each module that has switches, their values by name.
Values = Mapping[str, Mapping[str, Any]]

# Attributes under torch.backends. allow_tf32 overwrites fp32_precision, so it comes first.
_BACKENDS = (
    "cuda.matmul.allow_tf32",
    "cudnn.allow_tf32",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "mkldnn.enabled",
    "mkldnn.deterministic",
)
COMPILER_CONFIGS = ("torch._dynamo.config", "torch._inductor.config")
# Parts of the names of settings that differ between processes by themselves, or that a worker sets.
_NOT_THE_CALLERS = ("_dir", "compile_threads", "cache_size_limit", "recompile_limit")


def _attribute(root: Any, prefix: str, path: str) -> Switch:
    *owners, last = path.split(".")

    def owner() -> Any:
        return functools.reduce(getattr, owners, root)

    return f"{prefix}.{path}", lambda: getattr(owner(), last), lambda x: setattr(owner(), last, x)


def _of_torch(torch: Any) -> Iterator[Switch]:
    cuda = torch.backends.cuda
    yield (
        "torch's float32 matmul precision",
        torch.get_float32_matmul_precision,
        torch.set_float32_matmul_precision,
    )
    yield from (_attribute(torch.backends, "torch.backends", path) for path in _BACKENDS)
    yield (
        "torch's deterministic algorithms",
        torch.get_deterministic_debug_mode,
        torch.set_deterministic_debug_mode,
    )
    yield "torch's default dtype", torch.get_default_dtype, torch.set_default_dtype
    yield "torch's default device", torch.get_default_device, torch.set_default_device
    for kind in ("flash", "mem_efficient", "math", "cudnn"):
        read, write = getattr(cuda, f"{kind}_sdp_enabled"), getattr(cuda, f"enable_{kind}_sdp")
        yield f"torch's {kind} attention", read, write
    yield (
        "torch's 16-bit sums in math attention",
        lambda: cuda.fp16_bf16_reduction_math_sdp_allowed(),
        lambda allowed: cuda.allow_fp16_bf16_reduction_math_sdp(allowed),
    )
    for device in ("cpu", "cuda"):
        for name, read, write in (
            ("autocast", torch.is_autocast_enabled, torch.set_autocast_enabled),
            ("autocast dtype", torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            bound = functools.partial(read, device), functools.partial(write, device)
            yield f"torch's {name} on {device}", *bound


def _of_jax(jax: Any) -> Iterator[Switch]:
    def read(name: str) -> Any:
        return getattr(jax.config, name) if hasattr(jax.config, name) else jax.config.read(name)

    for name in jax.config.values:
        yield name, functools.partial(read, name), functools.partial(jax.config.update, name)


def _switches(module_name: str) -> Iterator[Switch]:
    module = importlib.import_module(module_name)
    if module_name not in COMPILER_CONFIGS:
        yield from _of_torch(module) if module_name == "torch" else _of_jax(module)
        return
    for name, value in module.get_config_copy().items():
        if is_atom(value) and not any(part in name for part in _NOT_THE_CALLERS):
            yield _attribute(module, module_name, name)


def read(modules: Iterable[str]) -> Values:
    """`modules` are among "torch", "jax" and COMPILER_CONFIGS."""
    values: dict[str, dict[str, Any]] = {module: {} for module in modules}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of switches that are deprecated
        for module, found in values.items():
            for name, get, _ in _switches(module):
                # Not in this version; or allow_tf32, unreadable once fp32_precision has been set.
                with contextlib.suppress(AttributeError, RuntimeError, TypeError):
                    found[name] = get()
    return values


def restore(values: Values) -> None:
    """Setting one switch may move another, so each is read just before it is set."""
    for module, wanted in values.items():
        for name, get, put in _switches(module):
            if name not in wanted:
                continue
            with contextlib.suppress(RuntimeError):
                if get() == wanted[name]:
                    continue
            put(wanted[name])
