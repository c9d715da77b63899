"""Kernels from attention-gym's functions, for two formulas of formulas.py.

attncheck verify examples/attention_gym.py:documents --op examples/formulas.py:documents
attncheck verify examples/attention_gym.py:sigmoid --op examples/formulas.py:sigmoid_attention

PyTorch's flex_attention has no backward pass on the CPU, and compiled it gives no LSE there.
"""

import torch
from attn_gym.masks import causal_mask, generate_doc_mask_mod
from attn_gym.mods.activation import generate_activation_score_mod, undo_softmax
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import attncheck

compiled = torch.compile(flex_attention, fullgraph=True, dynamic=True)
on_the_cpu = attncheck.declare(layout="bhtd", device="host", backward=False)
offsets = torch.tensor([0, 5, 6, 64, 129, 1024])
in_documents = generate_doc_mask_mod(causal_mask, offsets)
as_sigmoid = generate_activation_score_mod(torch.sigmoid, offset=0)


@on_the_cpu
def documents(q, k, v):
    blocks = create_block_mask(in_documents, None, None, q.shape[2], k.shape[2], q.device)
    return compiled(q, k, v, block_mask=blocks, enable_gqa=q.shape[1] != k.shape[1])


@on_the_cpu
def sigmoid(q, k, v):
    o, extra = flex_attention(q, k, v, as_sigmoid, return_aux=AuxRequest(lse=True))
    return undo_softmax(o, extra.lse, v.sum(dim=2, keepdim=True), offset=0).to(q.dtype)
