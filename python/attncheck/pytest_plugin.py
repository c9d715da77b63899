"""The fixture `check_kernel`, and options that size or debug every check of a test run."""

# pytest 6 has no name `Parser`, so the annotations must stay unevaluated.
from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest

from attncheck._verify import Kernel, Result, verify


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("attncheck")
    group.addoption("--attncheck-cases", type=int, help="How many cases each check draws")
    group.addoption("--attncheck-seed", type=int, help="Which cases each check draws")
    group.addoption(
        "--attncheck-in-process",
        action="store_true",
        default=None,
        help="Run kernels in pytest's own process, where a breakpoint stops",
    )


@pytest.fixture
def check_kernel(request: pytest.FixtureRequest) -> Callable[..., Result]:
    """attncheck.verify, which fails the test with its report unless the verdict is a pass."""

    def check(kernel: Kernel, **keywords: Any) -> Result:
        __tracebackhide__ = True
        for name in ("cases", "seed", "in_process"):
            if (value := request.config.getoption(f"attncheck_{name}")) is not None:
                keywords[name] = value
        result = verify(kernel, **keywords)
        if not result.ok:
            pytest.fail(result.report, pytrace=False)
        request.node.add_report_section("call", "attncheck", result.report)
        return result

    return check
