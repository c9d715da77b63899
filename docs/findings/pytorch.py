"""Shows each PyTorch fault of docs/findings.md with PyTorch alone, on a GPU.

python docs/findings/pytorch.py          all of them, each in a process of its own
python docs/findings/pytorch.py NAME     one
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

FLASH = SDPBackend.FLASH_ATTENTION
EFFICIENT = SDPBackend.EFFICIENT_ATTENTION
CUDNN = SDPBackend.CUDNN_ATTENTION


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape, device="cuda").to(dtype)


def strided(x, strides, offset=0):
    """The same values at other places in a buffer of NaN."""
    span = offset + 1 + sum((n - 1) * s for n, s in zip(x.shape, strides, strict=True))
    buffer = torch.full((span,), torch.nan, dtype=x.dtype, device="cuda")
    return buffer.as_strided(x.shape, strides, offset).copy_(x)


def compare(backend, q, k, v, do=None, **options):
    """Prints the largest error of o, dq, dk and dv against the math back end in fp64."""

    def run(backend, tensors):
        leaves = [x.detach().requires_grad_() for x in tensors[:3]]
        with sdpa_kernel(backend):
            o = scaled_dot_product_attention(*leaves, **options)
        assert o is not None, "it returned None"
        return [o, *torch.autograd.grad(o, leaves, tensors[3])]

    do = randn(*q.shape[:3], v.shape[3], dtype=q.dtype) if do is None else do
    want = run(SDPBackend.MATH, [x.double().contiguous() for x in (q, k, v, do)])
    got = run(backend, [q, k, v, do])
    for name, a, b in zip(("o", "dq", "dk", "dv"), got, want, strict=True):
        if b.numel():
            print(f"{name} {(a - b).abs().max():.2g} of {b.abs().max():.2g}", end="; ")
    print()


def qkv(b, h, tq, tk, d, dtype=torch.float16):
    return [randn(b, h, t, d, dtype=dtype) for t in (tq, tk, tk)]


def far_keys():
    q, k, v = qkv(1, 4, 193, 31, 16)
    compare(EFFICIENT, q, strided(k, (0, 715828384, 16, 1)), v)


def far_gradient():
    compare(CUDNN, *qkv(1, 1, 7, 255, 128), strided(randn(1, 1, 7, 128), (0, 0, 715828016, 1)))


def far_cudnn_keys():
    q, k, v = qkv(1, 1, 129, 3, 128)
    compare(CUDNN, q, strided(k, (0, 0, 2147483784, 1)), v)


def stale_gradient_strides():
    tensors, do = qkv(2, 4, 5, 135, 80), randn(2, 4, 5, 80)
    compare(CUDNN, *tensors, do)
    compare(CUDNN, *tensors, strided(do, (1696, 424, 80, 1)))


def misaligned_keys():
    q, k, v = qkv(2, 1, 256, 95, 40)
    compare(CUDNN, q, strided(k, k.stride(), offset=2), v)


def negative_scores():
    q, k, v = qkv(1, 3, 115, 64, 32)
    q[..., 0], k[..., 0] = 64, -64
    compare(CUDNN, q, k, v)


def misaligned_queries():
    q, k, v = qkv(1, 1, 133, 125, 40)
    compare(FLASH, strided(q, q.stride(), offset=1), k, v)


FINDINGS = {
    "cudnn-negative-scores": negative_scores,
    "flash-misaligned": misaligned_queries,
    "flash-many-heads": lambda: compare(FLASH, *qkv(1, 65537, 1, 2, 16)),
    "cudnn-many-sequences": lambda: compare(CUDNN, *qkv(65600, 1, 3, 3, 16)),
    "cudnn-many-heads": lambda: compare(CUDNN, *qkv(1, 65537, 1, 137, 16)),
    "flash-scale-0": lambda: compare(FLASH, *qkv(1, 1, 37, 37, 64), scale=0.0),
    "flash-negative-scale": lambda: compare(FLASH, *qkv(1, 1, 37, 37, 64), scale=-0.2),
    "cudnn-scale-0": lambda: compare(CUDNN, *qkv(1, 1, 37, 37, 64), scale=0.0),
    "cudnn-negative-scale": lambda: compare(CUDNN, *qkv(1, 1, 37, 37, 64), scale=-0.2),
    "flash-many-sequences": lambda: compare(FLASH, *qkv(65600, 1, 1, 2, 16)),
    "efficient-many-heads": lambda: compare(EFFICIENT, *qkv(1, 65537, 1, 2, 16)),
    "efficient-empty-batch": lambda: compare(EFFICIENT, *qkv(0, 4, 2, 2, 256)),
    "cudnn-empty-batch": lambda: compare(CUDNN, *qkv(0, 4, 33, 33, 64)),
    "efficient-far-offset": far_keys,
    "cudnn-far-offset": far_gradient,
    "cudnn-far-keys": far_cudnn_keys,
    "cudnn-stale-strides": stale_gradient_strides,
    "cudnn-misaligned": misaligned_keys,
}


def isolated(name):
    done = subprocess.run([sys.executable, __file__, name], capture_output=True, text=True)
    errors = [line for line in done.stderr.splitlines() if "Error:" in line]
    ending = f"exit status {done.returncode} {' '.join(errors[-1:])}" if done.returncode else ""
    return f"{name}: {' then '.join(done.stdout.splitlines())}{ending}"


if __name__ == "__main__":
    torch.manual_seed(0)
    if len(sys.argv) > 1:
        FINDINGS[sys.argv[1]]()
    else:
        print(torch.__version__, torch.backends.cudnn.version(), torch.cuda.get_device_name())
        with ThreadPoolExecutor(8) as pool:
            print(*pool.map(isolated, FINDINGS), sep="\n")
