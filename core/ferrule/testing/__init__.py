"""The conformance suite: whether a platform computes what the references do.

It needs no test runner and no download, and every input is seeded.
"""

from ferrule.testing.report import Report, Result
from ferrule.testing.suite import PARTS, check
from ferrule.testing.trace import check_model

__all__ = ["PARTS", "Report", "Result", "check", "check_model"]
