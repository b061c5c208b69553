"""`halfstep run`: a thin front to torchrun."""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from halfstep._ranks import script_runner
from halfstep._ranks.reports import how_it_ended, read_reports, silent_culprit
from halfstep._ranks.threads import THREAD_VARIABLES, core_share
from halfstep._text import printable

_USAGE = "halfstep run --nproc N [--backend NAME] [torchrun flags] (script.py | -m module) [ARGS]"


def main(argv: list[str]) -> int:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    args = _parser(torchrun.get_args_parser()).parse_args(argv)
    nproc = torchrun.determine_local_world_size(args.nproc_per_node)
    if nproc < 1:
        raise ValueError(f"--nproc must be at least 1, not {nproc}.")
    runs_python = not (args.no_python or args.run_path)
    if runs_python and not args.module and not Path(args.training_script).exists():
        raise ValueError(f"There is no script {args.training_script!r}. For a module, use -m.")
    if args.backend:
        os.environ["HALFSTEP_BACKEND"] = args.backend
    if not any(os.environ.get(name) for name in THREAD_VARIABLES):
        os.environ["OMP_NUM_THREADS"] = str(core_share(nproc))
    if _on_one_host(args):
        args.standalone, args.local_addr = True, args.local_addr or "127.0.0.1"
    args.master_port = args.master_port or 29500
    with tempfile.TemporaryDirectory(prefix="halfstep-") as folder:
        if runs_python:
            mode = "module" if args.module else "script"
            args.training_script_args[:0] = [folder, mode, args.training_script]
            args.training_script, args.module = script_runner.__file__, False
        try:
            torchrun.run(args)
        except ChildFailedError as error:
            return _show_first_failure(Path(folder), error.failures)
        except SignalException as stop:
            return 128 + stop.sigval
    return 0


def _parser(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.prog, parser.usage = "halfstep run", _USAGE
    parser.description = "Run a script on several ranks. All of torchrun's flags are accepted."
    # An abbreviation in the script's own arguments would be matched against torchrun's flags.
    parser.allow_abbrev = False
    parser.set_defaults(master_port=int(os.environ.get("PET_MASTER_PORT", 0)))
    ours = parser.add_argument_group("halfstep's options")
    ours.add_argument(
        "--nproc",
        dest="nproc_per_node",
        metavar="N",
        default=argparse.SUPPRESS,
        help="ranks on this host, or 'auto'",
    )
    ours.add_argument("--backend", metavar="NAME", help="sets HALFSTEP_BACKEND for the ranks")
    return parser


def _on_one_host(args: argparse.Namespace) -> bool:
    """Whether nothing says where to meet, so that a free port will do."""
    static = args.rdzv_backend == "static" and not args.rdzv_endpoint
    return args.nnodes in ("1", "1:1") and static and not args.master_port


def _show_first_failure(folder: Path, failures: dict[int, Any]) -> int:
    reports = read_reports(folder)
    # torchrun lists the ranks as it found them dead, and last those that it stopped itself.
    stopping = (-signal.SIGTERM, -getattr(signal, "SIGKILL", signal.SIGTERM))
    ended = [
        rank
        for order, (rank, failure) in enumerate(failures.items())
        if not order or failure.exitcode not in stopping
    ]
    if (rank := silent_culprit(reports, ended)) is not None:
        code = failures[rank].exitcode
        print(f"halfstep run: rank {rank} {how_it_ended(code)}.", file=sys.stderr)
        return 128 - code if code < 0 else code
    first = reports[0]
    verdict = "waited in vain for another rank" if first.secondary else "failed first"
    lines = map(printable, first.traceback.splitlines())
    print(f"\nhalfstep run: rank {first.rank} {verdict}.", *lines, sep="\n", file=sys.stderr)
    return 1
