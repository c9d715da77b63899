"""The property `graph` on PyTorch functions. A record of operators stands in for CUDA's capture."""

import pytest
import serving_kernels as kernels
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attncheck
from attncheck._worker.frameworks import for_torch

CASE = "softmax_attention b=3 tq=1 tk=9 d=16 dtype=fp32 grad=none varlen=padded lengths_k=9/0/4"
DECLARED = {"backward": False, "compiles": False, "domain": "", "profile": "default"}
RUN = DECLARED | {"layout": "bthd", "in_process": True, "device": "host"}


class Record(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if torch.is_tensor(result) and not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            result.copy_(operator(*args, **kwargs))


@pytest.fixture
def capturing(monkeypatch):
    """A list that is not empty during a capture."""
    active = []

    def capture(_, call):
        active.append(True)
        try:
            with Record() as record:
                return call(), record.replay
        finally:
            active.clear()

    monkeypatch.setattr(for_torch.Arrays, "captures", True)
    monkeypatch.setattr(for_torch.Arrays, "capture", capture)
    return active


def masked(q, k, v, seqused_k):
    seen = torch.arange(k.shape[1]) < seqused_k[:, None]
    return torch.stack([kernels.attend(*x)[0] for x in zip(q, k, v, seen, strict=True)])


@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
def test_lengths_that_stay_in_their_tensor_pass(index_dtype, capturing):
    result = attncheck.repro(masked, CASE, property="graph", index_dtype=index_dtype, **RUN)
    assert result.ok, result


def test_lengths_that_are_read_on_the_host_fail(capturing):
    def sliced(q, k, v, seqused_k):
        longest = max(seqused_k.tolist())
        return masked(q, k[:, :longest], v[:, :longest], seqused_k)

    assert attncheck.repro(sliced, CASE, **RUN).ok
    result = attncheck.repro(sliced, CASE, property="graph", **RUN)
    assert result.verdict == "fail"
    assert "in the replay of a graph" in str(result)


@pytest.mark.parametrize("words", ["not permitted when capturing", "does not repeat the call"])
def test_trouble_with_capturing_is_no_fault(words, capturing):
    def kernel(q, k, v, seqused_k):
        if capturing and "permitted" in words:
            raise RuntimeError(f"CUDA error: operation {words}")
        return masked(q, k, v * (not capturing), seqused_k)

    result = attncheck.repro(kernel, CASE, property="graph", **RUN)
    assert result.counts == {"unsupported": 1}
    assert words in str(result)


def test_on_the_cpu_there_is_nothing_to_capture():
    result = attncheck.verify(masked, properties="graph", cases=2, **RUN)
    assert result.counts == {"unsupported": 2}
    assert not result.ok
    assert "cannot be captured" in str(result)
