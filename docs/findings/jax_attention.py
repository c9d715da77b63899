"""Shows each JAX fault of docs/findings.md with JAX alone."""

import jax
import jax.numpy as jnp


def attempt(name, shapes, dtype, **options):
    """Prints whether the output and the gradients are finite, or the error."""
    q, k, v = (jax.random.normal(jax.random.key(i), s, dtype) for i, s in enumerate(shapes))

    def loss(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, **options).astype(jnp.float32).sum()

    try:
        results = jax.tree.leaves(jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(q, k, v))
        print(name, "finite:", [bool(jnp.isfinite(x).all()) for x in results])
    except Exception as error:
        print(name, type(error).__name__, str(error).splitlines()[0])


def masked_row():
    """Prints the output for a query that sees no key, where V is 1."""
    ones = jnp.ones((1, 4, 1, 16))
    hidden = {"mask": jnp.zeros((1, 1, 4, 4), bool), "bias": jnp.full((1, 1, 4, 4), -jnp.inf)}
    for name, tensor in hidden.items():
        o = jax.nn.dot_product_attention(ones, ones, ones, **{name: tensor}, implementation="xla")
        print("xla-masked-row with a", name, "gives", o[0, 0, 0, 0])


if __name__ == "__main__":
    print(jax.__version__, jax.devices())
    masked_row()
    odd = [(2, 8, 12, 1), (2, 64, 6, 1), (2, 64, 6, 1)]
    attempt("xla-head-dim-1", odd, jnp.float16, implementation="xla")
    attempt("xla-one-token", [(1, 1, 1, 16)] * 3, jnp.bfloat16, implementation="xla")
    for scale in (0.0, -0.2):
        shapes = [(2, 2, 3, 64)] * 3
        attempt(f"cudnn-scale={scale}", shapes, jnp.bfloat16, scale=scale, implementation="cudnn")
