"""Gives a worker the code that the caller has set up, patches included, or refuses.

A worker imports the function afresh. So a new process does that first, and says what it finds at
each place that the function can reach. What differs from the caller goes into a pickle. A second
process loads that pickle, and must then agree with the caller.
"""

from __future__ import annotations

import collections
import os
import pickle
import re
import sys
import time
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from attncheck import _load
from attncheck._declare import UsageError
from attncheck._scratch import Scratch, import_path, python_environment
from attncheck._transfer import bytecode, modules, pickling
from attncheck._transfer import places as _places
from attncheck._transfer import switches as _switches
from attncheck._transfer.places import Place, describe, is_a, is_mock
from attncheck._transfer.reachable import WRAPPED, Reach, is_wrapper

_EMPTY = re.compile(r"absent|\{\}|\w+\(\)")  # the descriptions of nothing and of empty containers
# Environment variables of the frameworks, but for those that name a place on this machine.
_VARIABLES_OF_FRAMEWORKS = re.compile(
    r"(TRITON_|TORCH|PYTORCH_|XLA_|JAX_|NVIDIA_TF32_|CUBLAS_|FLA_)\w*(?<!_DIR)(?<!_PATH)"
)
_LONGEST_ERROR = 2000  # characters: the end of a traceback names its cause
_DEEPEST_DATA = 8  # levels of containers, beyond which a value is taken to contain itself


class NotCarried(UsageError):
    """A worker cannot be given what the caller has set up."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"a worker would not run the code that is set up here: {what}. "
            "Pass in_process=True to check the function in this process"
        )


@dataclass(frozen=True)
class _View:
    """What one process has at each place, and how its switches stand."""

    descriptions: dict[Place, str]
    identities: dict[Place, int | None]
    switches: dict[str, str]


def _view(values: Mapping[Place, object], switches: _switches.Values) -> _View:
    return _View(
        {place: describe(value) for place, value in values.items()},
        {place: _places.identity(value) for place, value in values.items()},
        {name: describe(x) for group in switches.values() for name, x in group.items()},
    )


def answer(question: str) -> None:
    """The new process: loads the function as a worker does, and replaces the file by its view."""
    name, files, places, switched = pickle.loads(Path(question).read_bytes())
    sys.argv = [name]
    _load.load(name)
    finder, values = _places.Finder(files), {}
    for place in places:
        try:
            values[place] = finder.value(place)
        except ImportError:
            values[place] = _places.Absent
    Path(question).write_bytes(pickle.dumps(_view(values, _switches.read(switched))))
    os._exit(0)  # the module may have started threads


def _is_within(place: Place, others: set[Place]) -> bool:
    return any(place[:length] in others for length in range(1, len(place) + 1))


def _differences(ours: _View, theirs: _View) -> list[Place]:
    """Only the outermost places: the parts of a value that differs are not listed."""
    found = {x for x, text in ours.descriptions.items() if theirs.descriptions[x] != text}
    alike = [x for x in ours.descriptions if ours.identities[x] and not _is_within(x, found)]
    # Two names for one object here must be that in the worker too, and the reverse.
    for one, other in ((ours, theirs), (theirs, ours)):
        sharing = collections.defaultdict(list)
        for place in alike:
            sharing[one.identities[place]].append(place)
        for places in sharing.values():
            if len({other.identities[place] for place in places}) > 1:
                found.update(places)
    return [x for x in ours.descriptions if x in found and not _is_within(x[:-1], found)]


class _Setup:
    """What the caller has, as far as one function can reach it."""

    def __init__(self, reach: Reach, scratch: Scratch) -> None:
        self._scratch = scratch
        self.reach = reach
        switched = list(reach.packages & {"torch", "jax"})
        if "torch" in switched and reach.uses_torch_compile():
            switched += _switches.COMPILER_CONFIGS
        self.switches = _switches.read(x for x in switched if x in sys.modules)
        self.ours = _view({place: x.value for place, x in reach.found.items()}, self.switches)

    def view_of_worker(self, name: str) -> _View:
        if not self.reach.found and not self.switches:
            return self.ours
        file = self._scratch.folder / "view"
        asked = name, self.reach.files, list(self.reach.found), list(self.switches)
        file.write_bytes(pickle.dumps(asked))
        start = "import sys; from attncheck._transfer.setup import answer; answer(sys.argv[1])"
        done = self._scratch.run(
            [sys.executable, "-c", start, str(file)], python_environment(import_path())
        )
        if done.returncode:
            cause = done.stderr.strip()[-_LONGEST_ERROR:] or f"exit status {done.returncode}"
            raise NotCarried(f"it does not load in a new process:\n{cause}")
        view: _View = pickle.loads(file.read_bytes())
        file.unlink()
        return view

    def moved_switches(self, theirs: _View) -> list[str]:
        # JAX defines some of its settings only when the module that uses them is imported.
        return [x for x, text in self.ours.switches.items() if theirs.switches.get(x, text) != text]

    def _difference(self, place: Place, theirs: _View) -> str:
        here, there = self.ours.descriptions[place], theirs.descriptions[place]
        if here == there:
            return f"{''.join(place)} is another object here than in a new process"
        return f"{''.join(place)} is {here} here, and {there} in a new process"

    def _is_data(self, value: Any, depth: int = _DEEPEST_DATA) -> bool:
        """Numbers, words, functions and the user's objects of those; not tensors or handles."""
        if _places.is_atom(value) or is_a(value, (type, types.BuiltinFunctionType, np.ufunc)):
            return True
        if is_a(value, types.FunctionType):
            return self.reach.is_users(value) or "<locals>" not in value.__qualname__
        if not depth or not (is_a(value, _places.CONTAINERS) or self.reach.is_users(value)):
            return False
        return all(self._is_data(x, depth - 1) for x in _places.parts(value).values())

    def _writers(self, place: Place) -> set[types.CodeType]:
        names = [step.strip(".<>") for step in place[1:]]
        return {code for name in names for code in self.reach.writers.get(name, ())}

    def _is_left(self, place: Place, fresh: str) -> bool:
        """`fresh` describes what a new process has there."""
        found, is_kept = self.reach.found[place], bool(self._writers(place))
        value, starts_empty = found.value, bool(_EMPTY.fullmatch(fresh))
        if any(map(is_mock, [value, *_places.items(value).values()])):
            return False
        if found.in_library:
            is_setting = callable(value) or self._is_data(value)
            return not self.reach.is_planted(value) and (is_kept or starts_empty or not is_setting)
        if is_kept:
            # After `if not loaded: load(); loaded = True`, a worker must still do the loading.
            name = place[-1].strip(".<>")
            guarded = any(bytecode.reads_first(code, name) for code in self._writers(place))
            is_flag = value is True and fresh == "False" and guarded
            return is_flag or not self._is_data(value) or bool(pickling.obstacle(value))
        # A cache of compiled kernels may be filled under another name, as a helper's argument.
        return starts_empty and not callable(value) and bool(pickling.obstacle(value))

    def left_to_worker(self, differences: list[Place], theirs: _View) -> set[Place]:
        """Those that the code has made itself, such as a cache, and that a worker makes again."""
        left = {place for place in differences if self._is_left(place, theirs.descriptions[place])}
        # What one function keeps belongs together, such as a buffer and its size. A dict has
        # keys of its own.
        loose = [place for place in left if not is_a(self.reach.found[place].value, dict)]
        restarted = {code for place in loose for code in self._writers(place)}
        return left | {place for place in differences if self._writers(place) & restarted}

    def _replaceable(self, place: Place) -> Place:
        """That place, or the nearest one around it whose value can be replaced in its holder."""
        while len(place) > 2 and place[:-1] in self.reach.found:
            holder = self.reach.found[place[:-1]].value
            # An object of a library, such as tl.float16, may be shared with the library itself.
            is_own = self.reach.is_users(holder) or is_wrapper(holder) or is_a(holder, (dict, list))
            if is_own and place[-1][1:] not in WRAPPED and not is_a(holder, tuple):
                break
            place = place[:-1]
        return place

    def changes(self, patched: list[Place], theirs: _View) -> dict[Place, Any]:
        """What a worker must put where."""
        changes = {}
        for place in patched:
            outer = self._replaceable(place)
            changes[outer] = self.reach.found[outer].value
            cause = "it is a module" if len(outer) == 1 else pickling.obstacle(changes[outer])
            if cause:
                raise NotCarried(f"{self._difference(place, theirs)}. It has no pickle ({cause})")
        return changes

    def unchanged(self, differences: Iterable[Place]) -> pickling.Known:
        """A cache of choices refers to the table that they came from, and must not get copies."""
        changed = set(differences)
        return {
            id(found.value): (place, self.reach.files[place[0]])
            for place, found in self.reach.found.items()
            if self.ours.identities[place] and not _is_within(place, changed)
        }

    def switches_to_set(self, theirs: _View) -> _switches.Values:
        moved = self.moved_switches(theirs)
        # Setting one of PyTorch's moves others, so they all go along.
        switches = {
            module: {name: x for name, x in group.items() if name in moved or module == "torch"}
            for module, group in self.switches.items()
            if group.keys() & moved
        }
        if cause := pickling.obstacle(switches):
            raise NotCarried(f"one of {', '.join(moved)} is set, and has no pickle ({cause})")
        return switches

    def require_agreement(self, theirs: _View, left: set[Place]) -> None:
        """With a process that has been given the changes."""
        for place in _differences(self.ours, theirs):
            if not _is_within(place, left):
                advice = "If its file has been edited since it was imported, reload the module"
                raise NotCarried(f"{self._difference(place, theirs)}. {advice}")
        if moved := self.moved_switches(theirs):
            raise NotCarried(f"{moved[0]} cannot be set in a worker as it is here")


def _reach(kernel: Callable[..., Any] | str, framework: str) -> Reach:
    if imported := pickling.imported(kernel):
        return Reach(imported.holder(), imported.place, framework)
    return Reach(kernel, None, framework)


def _start_time() -> float:
    """When this process began, as time.time() counts."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _require_unedited(name: str, files: Iterable[str]) -> None:
    """A name may mean the file as it is now, or the module as it was imported and patched."""
    for file in filter(os.path.exists, files):
        if os.path.getmtime(file) > _start_time():
            raise UsageError(
                f"{name}: {file} differs from the module that this process has imported from it. "
                "Reload the module to check the file, or pass the function to check the module"
            )


def ship(
    kernel: Callable[..., Any] | str, framework: str | None, path: Path, scratch: Scratch
) -> str:
    """The name by which a worker gets the kernel: its own if that will do, else `path`, a pickle.

    Raises NotCarried, or another UsageError for a name whose meaning is in doubt.
    """
    function: pickling.Imported | Callable[..., Any]
    if imported := pickling.imported(kernel):
        function, name = imported, kernel if isinstance(kernel, str) else imported.name()
        framework = framework or _load.framework_of(imported.function())
    elif isinstance(kernel, str):
        return kernel  # this process has not imported it, so it cannot have changed it
    else:
        if cause := pickling.obstacle(kernel):
            raise NotCarried(f"the function has no importable name, and no pickle ({cause})")
        function, name = kernel, str(path)
        framework = framework or _load.framework_of(kernel)
        pickling.pack(pickling.Parcel(function), path)

    setup = _Setup(_reach(kernel, framework), scratch)
    theirs = setup.view_of_worker(name)
    differences = _differences(setup.ours, theirs)
    left = setup.left_to_worker(differences, theirs)
    patched = [place for place in differences if place not in left]
    if not patched and not setup.moved_switches(theirs):
        return name
    if isinstance(kernel, str):
        _require_unedited(kernel, {setup.reach.files[place[0]] for place in patched})
    changes, switches = setup.changes(patched, theirs), setup.switches_to_set(theirs)
    unchanged = setup.unchanged([*differences, *changes])
    pickling.pack(pickling.Parcel(function, setup.reach.files, changes, switches), path, unchanged)
    setup.require_agreement(setup.view_of_worker(str(path)), left)
    return str(path)


def variables_set_for(kernel: Callable[..., Any] | str) -> dict[str, str]:
    """The environment variables that this process has set, and that may bear on the kernel.

    A worker inherits them all, but a task on another machine does not. It gets the frameworks', and
    those whose names stand in quotes in the user's files. The rest may be secrets.
    """
    reach = _reach(kernel, "")
    own = [x for x in set(reach.files.values()) if x.endswith(".py") and os.path.exists(x)]
    own = [x for x in own if not modules.is_installed(x) and not modules.is_standard(x)]
    source = "".join(Path(file).read_text(errors="replace") for file in own)
    named = reach.names | set(re.findall(r"""["'](\w+)["']""", source))
    at_start = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {
        name: value
        for name, value in os.environ.items()
        if f"{name}={value}" not in at_start
        and (name in named or _VARIABLES_OF_FRAMEWORKS.fullmatch(name))
        and name != "CUDA_VISIBLE_DEVICES"  # which Ray sets for each task
    }
