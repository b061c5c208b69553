"""`python -m tools.evidence BACKEND`"""

import argparse
import signal
import sys
from pathlib import Path

import tools.evidence
from tools.evidence.plan import CHECKS, COMPARISONS, SIZES
from tools.evidence.session import BUDGET, Session


def main(argv: list[str] | None = None) -> int:
    parts = [*CHECKS, *COMPARISONS]
    parser = argparse.ArgumentParser("python -m tools.evidence", description=tools.evidence.__doc__)
    parser.add_argument("backend", help="such as cuda, which brings cuda-fp8 along")
    parser.add_argument("--output", type=Path, default=Path("evidence.md"), help="the report")
    parser.add_argument("--size", choices=SIZES, help="default: small on a CPU, and else full")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    parser.add_argument("--budget", type=int, default=BUDGET, help="seconds (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each contender")
    args = parser.parse_args(argv)
    if min(args.budget, args.rounds) < 1:
        parser.error("--budget and --rounds must be at least 1")
    if args.output.is_dir() or not args.output.parent.is_dir():
        parser.error(f"--output must be a file in a folder that exists, not {str(args.output)!r}")
    session = Session(args.backend, args.output, args.budget, args.rounds)
    session.run(args.only, args.size)
    failures = session.evidence.failures()
    print(f"{session.evidence.seconds:4.0f} s  wrote {args.output}. Failures: {len(failures)}.")
    return 1 if failures else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that its processes end too
    sys.exit(main())
