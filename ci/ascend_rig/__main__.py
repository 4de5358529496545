"""python -m ci.ascend_rig CHIP COMMAND...: runs a command on a machine that seems to have CHIP."""

import argparse
import os

from .machine import CHIPS, environment

parser = argparse.ArgumentParser(prog="python -m ci.ascend_rig")
parser.add_argument("chip", choices=CHIPS)
parser.add_argument("command", nargs=argparse.PARSER)
arguments = parser.parse_args()
os.execvpe(arguments.command[0], arguments.command, environment(arguments.chip))
