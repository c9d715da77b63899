"""Records a score_mod of FlexAttention, so that a formula's worker can repeat it later.

The function itself cannot be sent: it may hold a whole model, and tensors that change meanwhile.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from attncheck._formula.flex import Mod, flex
from attncheck._watch.call import Unreadable

# The formula holds whole matrices, which take about a gigabyte at this many queries times keys.
MOST_PAIRS = 1 << 22
# The variable that names the file with the recording of the call that is being judged.
FILE = "ATTNCHECK_SCORE_MOD"

_SAVED_FORMULA = '''"""The formula of a call that a watch kept, with its score_mod as recorded."""

import pickle
from pathlib import Path

import attncheck

flex_attention = attncheck.flex(pickle.loads(Path(__file__).with_suffix(".pickle").read_bytes()))
'''


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor: the five arguments come first, and then each step's results."""

    number: int


@dataclass
class Recording:
    """A score_mod that holds only calls of PyTorch, and copies of the tensors that they read."""

    # Each has a function, its arguments and keywords, and whether gradients were on.
    steps: list[tuple[Callable[..., Any], Any, bool]] = field(default_factory=list)
    result: Any = None
    # Which sequences, heads, queries and keys of the call its indices count.
    places: tuple[range, ...] = ()

    def reads_the_batch(self) -> bool:
        return _Slot(1) in [x for x in tree_leaves(self.steps) if isinstance(x, _Slot)]

    def of_part(self, *places: range) -> bytes:
        """As a pickle. If it reads the batch index, the part must have one sequence."""
        try:
            return pickle.dumps(replace(self, places=places))
        except (pickle.PicklingError, TypeError, AttributeError):
            raise Unreadable("its score_mod has a custom operator or autograd Function") from None

    def __call__(self, score: Any, b: Any, *indices: Any) -> Any:
        tensors = [score, torch.tensor(self.places[0].start)]
        for index, place in zip(indices, self.places[1:], strict=True):
            # A formula is first tried at other sizes, which must stay inside the tables.
            tensors.append(place.start + place.step * index.clamp(max=len(place) - 1))

        def filled(values: Any) -> Any:
            return tree_map_only(_Slot, lambda x: tensors[x.number], values)

        for function, arguments, has_gradients in self.steps:
            args, kwargs = filled(arguments)
            with torch.set_grad_enabled(has_gradients):
                tensors += filter(torch.is_tensor, tree_leaves(function(*args, **kwargs)))
        return filled(self.result)


class _Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.recording = Recording()
        self.tensors: list[Any] = []  # by their slots
        self.captured: list[Any] = []

    def saved(self, x: Any) -> Any:
        if not torch.is_tensor(x):
            return torch.device("cpu") if isinstance(x, torch.device) else x
        for number, known in enumerate(self.tensors):
            if known is x:
                return _Slot(number)
        self.captured.append(x)
        return x.detach().to("cpu", copy=True)

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            has_gradients, arguments = torch.is_grad_enabled(), (args, kwargs or {})
            # Without a graph, checkpointing has nothing of ours to count.
            args, kwargs = tree_map_only(
                torch.Tensor, lambda x: x.detach() if x.requires_grad else x, arguments
            )
            result = function(*args, **kwargs)
            if results := [*filter(torch.is_tensor, tree_leaves(result))]:
                step = function, tree_map(self.saved, arguments), has_gradients
                self.recording.steps.append(step)
                self.tensors += results
            return result


def record(score_mod: Mod, device: Any) -> tuple[Recording, list[Any]]:
    """Also gives the tensors that it reads beside its arguments."""
    recorder = _Recorder()

    def recorded(*arguments: Any) -> Any:
        recorder.tensors += arguments
        with torch._C._EnableTorchFunction(), torch.enable_grad(), recorder:
            result = score_mod(*arguments)
        recorder.recording.result = recorder.saved(result)
        return result

    # As in FlexAttention, vmap keeps the function from branching on its arguments' values.
    indices = torch.zeros(4, 1, dtype=torch.int64, device=device)
    torch.vmap(recorded)(torch.zeros(1, device=device), *indices)
    return recorder.recording, recorder.captured


def save(recording: bytes, folder: str) -> str:
    """Returns what `--op` takes."""
    path = Path(folder, "score_mod.py")
    path.with_suffix(".pickle").write_bytes(recording)
    path.write_text(_SAVED_FORMULA)
    return f"{path}:flex_attention"


def _of_this_call(score: Any, *indices: Any) -> Any:
    """The file is empty while the formula is loaded, and its cost is measured."""
    if not (recording := Path(os.environ[FILE]).read_bytes()):
        return 2 * torch.tanh(score / 2)
    with _disable_current_modes():  # which would take the bytes of any real tensor for fp64
        score_mod = pickle.loads(recording)
    return score_mod(score, *indices)


# One formula serves all calls, since loading one takes seconds.
formula = flex(_of_this_call)
