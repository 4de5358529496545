"""torch_npu's operators on the CPU, each asserting its documented limits, as the wheel does not.

A reference gets every argument of the schema by name. It writes to those that the operator changes
in place, and returns the leading outputs. A mode that it does not model is refused, never ignored.
"""

from . import atb, attention, moe, quantised, rowwise
from .limits import REFERENCES

__all__ = ["REFERENCES", "atb", "attention", "moe", "quantised", "rowwise"]
