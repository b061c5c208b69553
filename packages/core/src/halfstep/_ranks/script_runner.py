"""Runs the user's script or module in a rank of `halfstep run`, and reports how it failed.

It is started by path, and imports nothing of ours beforehand: the script may want to set the
environment before torch is imported.
"""

import os
import runpy
import sys
import time
from pathlib import Path

_LINGER_SECONDS = 1


def main() -> None:
    folder, mode, *sys.argv = sys.argv[1:]
    target = sys.argv[0]
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        sys.path[0] = os.getcwd() if mode == "module" else os.path.dirname(os.path.realpath(target))
    try:
        if mode == "module":
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except Exception as error:
        from halfstep._ranks.reports import write_report

        frame = error.__traceback__
        while frame and frame.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
            frame = frame.tb_next
        report = write_report(Path(folder), int(os.environ["RANK"]), error.with_traceback(frame))
        if report.secondary:  # Let the launcher first find the rank that this one has lost.
            time.sleep(_LINGER_SECONDS)
        raise


if __name__ == "__main__":
    main()
