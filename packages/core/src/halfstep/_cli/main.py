"""The `halfstep` command. Each subcommand is a module of this folder, imported on demand."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import halfstep
from halfstep._text import printable

COMMANDS = {
    "backends": "list the backends, and whether each can run here",
    "demo": "train a small language model",
    "run": "start a script on several processes, through torchrun",
    "check": "run the conformance suite on a backend",
    "bench": "find the fastest and the leanest settings for a model on this machine",
    "audit": "show, layer by layer, where a precision hurts a model",
    "checkpoint": "list, describe and verify checkpoints",
    "export": "write a checkpoint's weights as a safetensors file",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="halfstep", description=halfstep.__doc__)
    parser.add_argument("--version", action="version", version=halfstep.__version__)
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    parsers = {
        name: subparsers.add_parser(name, help=summary, description=summary)
        for name, summary in COMMANDS.items()
    }
    if not words or words[0] not in COMMANDS:
        parser.parse_args(words or ["--help"])
    command = importlib.import_module(f"halfstep._cli.{words[0]}")
    try:
        if words[0] == "run":  # its arguments belong to torchrun and the script
            return command.main(words[1:])
        command.add_arguments(parsers[words[0]])
        return command.run(parser.parse_args(words))
    except (halfstep.HalfstepError, ValueError, OSError) as error:
        message = "\n".join(map(printable, str(error).splitlines()))
        print(f"halfstep {words[0]}: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
