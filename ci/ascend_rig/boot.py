"""Puts a Python process on the rig as it starts, so that any program runs there unchanged."""

import os
from pathlib import Path

import ferrule_ascend

from . import dispatch
from .references import REFERENCES

ferrule_ascend.ROOT = Path(os.environ["ASCEND_RIG_ROOT"])
dispatch.intercept(REFERENCES)
