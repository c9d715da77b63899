"""The shape of the source: includes go one way, and no type is defined twice."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Each folder may include itself and these. docs/architecture.md has the same table.
BELOW = {
    "fixtures": [],
    "reference": ["fixtures"],
    "kernels": [],
    "harness": ["fixtures", "reference", "kernels"],
    "properties": ["fixtures", "reference", "harness"],
    "runner": ["fixtures", "reference", "harness", "properties"],
    "cli": ["fixtures", "reference", "kernels", "harness", "properties", "runner"],
}


def sources(*folders):
    paths = [x for folder in folders for x in (ROOT / folder).rglob("*")]
    return {
        str(x.relative_to(ROOT)): x.read_text()
        for x in sorted(paths)
        if x.suffix in (".cpp", ".hpp", ".cu")
    }


def forbidden_includes(files):
    found = []
    for name, text in files.items():
        own = name.partition("/")[0]
        for header in re.findall(r'^#include "(\w+/[^"]+)"', text, re.M):
            # The vector types change their size with the instruction set.
            hidden = (
                header.startswith(("reference/softmax/tiling/", "reference/linear/scan/"))
                and own != "reference"
            )
            if hidden or header.partition("/")[0] not in [own, *BELOW[own]]:
                found.append((name, header))
    return found


def types_in(text):
    """The full names of the types that other files can see, which start at column 0."""
    scopes = []
    for line in text.splitlines():
        if opened := re.match(r"(?:inline )?namespace ?(.*?) ?\{$", line):
            scopes.append(opened[1].replace("inline ", ""))
        elif line.startswith("}  // namespace"):
            scopes.pop()
        elif all(scopes) and (
            found := re.match(r"(?:struct|class|union|enum(?: class)?) (\w+)(?: final)? [:{]", line)
        ):
            yield "::".join([*scopes, found[1]])


def defined_twice(files):
    """The linker would silently give both types the members of one."""
    places = defaultdict(set)
    for name, text in files.items():
        for full_name in types_in(text):
            places[full_name].add(name)
    return {full_name: names for full_name, names in places.items() if len(names) > 1}


def test_includes_go_one_way():
    assert forbidden_includes(sources(*BELOW)) == []
    upward = {"harness/a.cpp": '#include "runner/runner.hpp"\n#include "fixtures/case.hpp"\n'}
    assert forbidden_includes(upward) == [("harness/a.cpp", "runner/runner.hpp")]


def test_no_type_is_defined_twice():
    assert defined_twice(sources(*BELOW)) == {}


def test_only_an_unnamed_namespace_or_another_name_keeps_two_types_apart():
    def inside(scope):
        return f"namespace {scope}{{\nstruct Part {{\n}};\n}}  // namespace\n"

    files = {
        "a": inside("x "),
        "b": inside("x "),
        "c": inside("y "),
        "d": inside(""),
        "e": inside(""),
    }
    assert defined_twice(files) == {"x::Part": {"a", "b"}}


@pytest.mark.parametrize("folder", ["harness", "properties", "runner"])
def test_a_folder_has_its_own_namespace(folder):
    for name, text in sources(folder).items():
        opened = set(re.findall(r"^namespace (.+) \{$", text, re.M))
        assert opened == {f"attncheck::inline {folder}"}, name
