"""Runs a command, with pretend GPUs in each Python process of it."""

import argparse
import os
import sys
from pathlib import Path

parser = argparse.ArgumentParser(prog="python tests/support/pretend_cuda", description=__doc__)
parser.add_argument("capability", type=int, help="such as 86 or 90")
parser.add_argument("command", nargs=argparse.REMAINDER, help="looked for beside this Python first")
args, here = parser.parse_args(), Path(__file__).resolve().parent
if not args.command:
    parser.error("give a command to run")
folders = str(here / "startup"), str(here.parent), os.environ.get("PYTHONPATH")
os.environ.update(PRETEND_CUDA=str(args.capability), PYTHONPATH=os.pathsep.join(filter(None, folders)))
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
os.execvp(args.command[0], args.command)
