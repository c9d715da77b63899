"""Tells the author of an attention kernel whether it is right."""

from attncheck._declare import Unavailable, Unsupported, UsageError, declare
from attncheck._verify import Failure, Result, repro, verify

__all__ = [
    "Failure",
    "Result",
    "Unavailable",
    "Unsupported",
    "UsageError",
    "declare",
    "repro",
    "verify",
]
