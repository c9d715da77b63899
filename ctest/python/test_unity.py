"""The unity build keeps apart any two sources of which one could change what the other means."""

import subprocess
from pathlib import Path

import pytest

UNITY = Path(__file__).parents[2] / "cmake/unity.cmake"
HEADERS = {"outer.hpp": '#include "inner.hpp"\n', "inner.hpp": "\nint half(double x);\n"}
HALF = "int half(int x) { return x / 2; }"


def private(code):
    return f"\nnamespace {{\n{code}\n}}  // namespace\n"


@pytest.fixture
def joined(tmp_path):
    def joined(first, second):
        for name, text in (HEADERS | {"a.cpp": first, "b.cpp": second}).items():
            (tmp_path / name).write_text(text)
        (tmp_path / "script.cmake").write_text(f"""
            cmake_minimum_required(VERSION 3.22)
            include("{UNITY}")
            attncheck_group_sources(numbers . ./a.cpp ./b.cpp)
            message("${{numbers}}")""")
        words = ["cmake", "-P", "script.cmake"]
        printed = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True).stderr
        return {"0;0\n": True, "0;1\n": False}[printed]

    return joined


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (HALF, private("double half(double x) { return x / 2; }")),
        (HALF, '#include "outer.hpp"\n'),
        (HALF, private("[[nodiscard]] std::function<int(int)> half() { return {}; }")),
        (HALF, private("template <class T>\ndecltype(auto) half(T x) { return x; }")),
        ("using Row [[gnu::vector_size(16)]] = int;", private("struct Row final : Base {\n};")),
        ("constexpr int kSizes[2] = {1, 2};", private("const std::vector<int> kSizes{3};")),
    ],
)
def test_a_shared_name_keeps_two_sources_apart(joined, one, other):
    assert not joined(private(one), other)
    assert not joined(other, private(one))


def test_a_private_function_hides_none_of_the_c_library(joined):
    assert not joined(private("int round(int x);"), "\ndouble f() { return round(0.5); }\n")


@pytest.mark.parametrize(
    "code",
    [
        "using namespace softmax;",
        "using enum Kind;",
        "enum Kind { first, second };",
        "Words operator+(Words a, Words b);",
        "#define NDEBUG",
    ],
)
def test_nothing_follows_what_acts_without_being_named(joined, code):
    assert not joined(private(code), private(HALF))


def test_members_comments_and_strings_are_no_obstacle(joined):
    code = 'int f(Row r) {\n  puts("half(");  // half()\n  return r.half();\n}'
    assert joined(private(HALF), private(code))
