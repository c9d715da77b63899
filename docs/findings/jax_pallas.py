"""Shows the faults of JAX's Pallas GPU kernels in docs/findings.md. It needs no attncheck."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.gpu import attention, decode_attention

INTERPRET = jax.default_backend() == "cpu"


def causal_with_more_queries():
    """Compares mha with its own reference, for 256 queries."""
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 256, 1, 64))
    for keys in (256, 128):
        inputs, options = (q, k[:, :keys], v[:, :keys], None), {"sm_scale": 0.125, "causal": True}
        o = attention.mha(*inputs, **options, interpret=INTERPRET)
        right = jnp.isclose(o, attention.mha_reference(*inputs, **options), atol=0.01).all(
            (0, 2, 3)
        )
        print(
            f"mha with {keys} keys: {(~right).sum()} rows are wrong; the last has {o[0, -1, 0, 0]}"
        )


def long_decode_in_fp16():
    """All keys weigh the same and V is 1/4, so the output is 1/4."""
    for keys in (32768, 65536):
        q, v = jnp.zeros((1, 16, 16), jnp.float16), jnp.full((1, keys, 16), 0.25, jnp.float16)
        o = decode_attention.mqa(q, v, v, interpret=INTERPRET)
        print(f"mqa with {keys} keys gives {o[0, 0, 0]}")


causal_with_more_queries()
long_decode_in_fp16()
