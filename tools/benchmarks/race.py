"""Races halfstep's options against hand-written loops on five real models, on one GPU.

It is the evidence command's five parts for those models, with time enough for all of them.
"""

import argparse
import sys

from tools.evidence.__main__ import main
from tools.evidence.plan import RACES

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cuda")
    args, others = parser.parse_known_args()
    budget = 90 + sum(race.seconds for race in RACES.values())
    flags = ["--output", "race.md", "--budget", str(budget), "--only", *RACES]
    sys.exit(main([args.backend, *flags, *others]))
