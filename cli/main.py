"""Dispatches to a command. Each is a module here with `add_arguments(parser)` and `run(args) -> exit status`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from prefixattn import __version__

# Name: (summary, the extra that installs what it imports).
COMMANDS = {
    "demo": ("ask a real model two questions on a document, and compare hit with miss", "model"),
    "verify": ("check this machine's back ends against the reference, and hit against miss", "model"),
    "bench": ("time the kernels beside the peers that are installed", "bench"),
    "replay": ("run a request log through the prefix cache, with no model", "replay"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="prefixattn", description="Attention whose cache hits equal its misses.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {name: commands.add_parser(name, help=text, description=text) for name, (text, _) in COMMANDS.items()}
    # Only the chosen command is imported, so that --help is instant and needs no extra.
    name = parser.parse_args(argv[:1]).command
    if name == "verify":  # threads that spin while they wait make the reference much slower on a busy machine
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        command = importlib.import_module(f".{name}", __package__)
        command.add_arguments(parsers[name])
        return int(command.run(parser.parse_args(argv)))
    except ModuleNotFoundError as error:
        message = f"{error}; install prefixattn with its [{COMMANDS[name][1]}] or [all] extra"
    except (OSError, ValueError) as error:
        message = str(error)
    except KeyboardInterrupt:
        return 130
    print(f"prefixattn {name}: {message}", file=sys.stderr)
    return 2
