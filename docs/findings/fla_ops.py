"""Shows each FLA fault of docs/findings.md with fla-core alone, on a GPU.

python docs/findings/fla_ops.py          all of them, each in a process of its own
python docs/findings/fla_ops.py NAME...  some
"""

import torch
from fla.ops.delta_rule import fused_recurrent_delta_rule
from fla.ops.hgrn import chunk_hgrn
from fla.ops.rwkv6 import fused_recurrent_rwkv6
from isolation import main
from torch.nn.functional import logsigmoid, normalize


def randn(*shape):
    return torch.randn(shape, device="cuda")


def hgrn_race():
    """With x = 1 and no decay, o counts the tokens, exactly."""
    x = torch.ones(2, 2048, 64, device="cuda")
    results = [chunk_hgrn(x, torch.zeros_like(x))[0] for _ in range(100)]
    wrong = (torch.stack(results) - x.cumsum(1)).abs() > 0.5
    rows = wrong.any(3).any(1).any(0).nonzero().flatten().tolist()
    print(
        f"{wrong.flatten(1).any(1).sum()} of 100 runs are wrong, from row {rows[:1]} on;"
        f" {sum(not torch.equal(o, results[0]) for o in results)} differ from the first"
    )


def hgrn_states():
    """With no decay, the final state is the initial one plus the sum of x."""
    x, state = randn(1, 16, 64).requires_grad_(), randn(1, 64).requires_grad_()
    _, final = chunk_hgrn(x, torch.zeros_like(x), state, output_final_state=True)
    final.sum().backward()
    print(f"dx is {x.grad.abs().max():.2g} and dinitial_state is {state.grad}; both should be 1")


def rwkv6_final_state():
    r, k, v, w = (randn(1, 16, 1, 64) for _ in range(4))
    v.requires_grad_()
    _, final = fused_recurrent_rwkv6(r, k, v, logsigmoid(w), randn(1, 64), output_final_state=True)
    final.sum().backward()
    print(f"the last token's dv is {v.grad[0, -1, 0, 0]:.3g} and should be {k[0, -1].sum():.3g}")


def delta_rule_constant_state():
    q, k, v = (normalize(randn(1, 16, 1, 64), dim=-1).requires_grad_() for _ in range(3))
    beta = randn(1, 16, 1).sigmoid()
    for wanted in (True, False):
        state = randn(1, 1, 64, 64).requires_grad_(wanted)
        o, _ = fused_recurrent_delta_rule(q, k, v, beta, initial_state=state)
        o.backward(torch.ones_like(o))
        print(f"it runs with initial_state.requires_grad={wanted}")


FINDINGS = {
    "hgrn-race": hgrn_race,
    "hgrn-states": hgrn_states,
    "rwkv6-final-state": rwkv6_final_state,
    "delta-rule-constant-state": delta_rule_constant_state,
}

if __name__ == "__main__":
    main(FINDINGS)
