"""Tells the author of an attention kernel whether it is right."""

from attncheck._campaign import campaign
from attncheck._declare import Unavailable, Unsupported, UsageError, declare
from attncheck._formula import formula
from attncheck._formula.flex import flex
from attncheck._verify import Failure, Result, repro, verify
from attncheck._watch import watch
from attncheck._watch.seen import Seen
from attncheck.tensors import Expected, assert_close, reference

__all__ = [
    "Expected",
    "Failure",
    "Result",
    "Seen",
    "Unavailable",
    "Unsupported",
    "UsageError",
    "assert_close",
    "campaign",
    "declare",
    "flex",
    "formula",
    "reference",
    "repro",
    "verify",
    "watch",
]
