"""Shows each PyTorch fault of docs/findings.md with PyTorch alone, on a GPU.

python docs/findings/pytorch.py          all of them, each in a process of its own
python docs/findings/pytorch.py NAME...  some
"""

import torch
from isolation import main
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


def masked_row():
    mask = torch.ones(1, 1, 64, 64, dtype=torch.bool, device="cuda")
    mask[:, :, 5] = False
    tensors = qkv(1, 2, 64, 64, 64)
    for backend in (EFFICIENT, CUDNN):
        with sdpa_kernel(backend):
            o = scaled_dot_product_attention(*tensors, attn_mask=mask)
        print(f"{backend.name} gives {o[:, :, 5].abs().max():.2g}", end="; ")
    print("a row that sees no key should be 0")


def fp32_bias():
    tensors, bias = qkv(1, 2, 64, 64, 64), randn(1, 2, 64, 64, dtype=torch.float32)
    with sdpa_kernel(SDPBackend.MATH):
        want = scaled_dot_product_attention(*tensors, attn_mask=bias)
    for given in (bias.half(), bias):
        with sdpa_kernel(CUDNN):
            o = scaled_dot_product_attention(*tensors, attn_mask=given)
        print(f"o is off by {(o - want).abs().max():.2g} with a bias in {given.dtype}", end="; ")
    print()


def dropout_rows():
    """With Q = K = 0 and V = I, the output is the dropout mask."""
    zeros = torch.zeros(1, 1, 64, 64, dtype=torch.float16, device="cuda")
    identity = torch.diag_embed(zeros[..., 0] + 1)
    for backend in (FLASH, CUDNN):
        with sdpa_kernel(backend):
            kept = scaled_dot_product_attention(zeros, zeros, identity, dropout_p=0.5)[0, 0] != 0
        same = (kept[0::4] == kept[2::4]).float().mean()
        print(
            f"{backend.name} keeps {kept.float().mean():.2f}, has {len(kept.int().unique(dim=0))}"
            f" distinct rows of 64, and rows 4n and 4n+2 agree in {same:.2f}",
            end="; ",
        )
    print("chance is 0.5")


def infinite_output():
    """Dropout doubles the weights that it keeps, so one channel of O overflows in some rows."""
    q, k, v = qkv(1, 1, 128, 8, 128)
    v[..., 0] = 60000

    def run(values):
        torch.manual_seed(0)
        with sdpa_kernel(CUDNN):
            o = scaled_dot_product_attention(q.requires_grad_(), k, values, dropout_p=0.5)
        return o, *torch.autograd.grad(o, q, torch.full_like(o, 2**-8))

    (o, dq), (_, half) = run(v), run(v / 2)  # dq is linear in V, and half of it does not overflow
    rows = o.isinf().any(-1) & dq.isfinite().all(-1)
    error = (dq[rows] - 2 * half[rows]).float().norm() / (2 * half[rows]).float().norm()
    print(f"dq is finite in {rows.sum()} rows whose output is not, and off by {error:.0%} there")


def many_sequences_with_bias():
    leaves = [x.requires_grad_() for x in (*qkv(65536, 1, 1, 1, 16), randn(65536, 1, 1, 1))]
    with sdpa_kernel(EFFICIENT):
        o = scaled_dot_product_attention(*leaves)
    o.backward(torch.ones_like(o))
    print("no error")


def only_bias_gradient():
    bias = randn(2, 3, 32, 32).requires_grad_()
    with sdpa_kernel(EFFICIENT):
        o = scaled_dot_product_attention(*qkv(2, 3, 32, 32, 16), attn_mask=bias)
    o.backward(torch.ones_like(o))
    print("no error")


def varlen(q, k, v, **options):
    """Of one sequence, in the layout [t, h, d]."""
    from torch.nn.attention.varlen import varlen_attn

    ends = [torch.tensor([0, len(x)], dtype=torch.int32, device="cuda") for x in (q, k)]
    return varlen_attn(q, k, v, *ends, len(q), len(k), **options)


def varlen_empty(tq, tk):
    o = varlen(*(randn(t, 2, 64).requires_grad_() for t in (tq, tk, tk)))
    torch.cuda.synchronize()
    print("the forward pass ran")
    o.backward(torch.ones_like(o))
    torch.cuda.synchronize()
    print("the backward pass ran")


def varlen_window(left, right, tq=100, tk=20):
    """With Q = K = 0 and V = I, the output shows which keys a query sees."""
    q, k = (torch.zeros(t, 1, 32, dtype=torch.float16, device="cuda") for t in (tq, tk))
    v = torch.eye(tk, 32, dtype=torch.float16, device="cuda")[:, None]
    seen = varlen(q, k, v, window_size=(left, right))[:, 0, :tk].cpu() != 0
    ahead = torch.arange(tk) - (torch.arange(tq)[:, None] + tk - tq)
    want = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    print(
        f"{(seen != want).any(1).sum()} of {tq} queries see the wrong keys;"
        f" the first sees {seen[0].sum()} and should see {want[0].sum()}"
    )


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
    "cudnn-masked-row": masked_row,
    "cudnn-fp32-bias": fp32_bias,
    "cudnn-dropout-rows": dropout_rows,
    "cudnn-infinite-output": infinite_output,
    "efficient-many-sequences-with-bias": many_sequences_with_bias,
    "efficient-only-bias-gradient": only_bias_gradient,
    "varlen-no-queries": lambda: varlen_empty(0, 16),
    "varlen-no-keys": lambda: varlen_empty(16, 0),
    "varlen-open-window": lambda: varlen_window(4, -1),
    "varlen-wide-window": lambda: varlen_window(-1, 30),
}

if __name__ == "__main__":
    main(FINDINGS)
