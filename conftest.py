import os

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# These rest on signals, limits on a file's size or a fork server, which Windows lacks.
_POSIX_ONLY = ("launch", "loop_machine_ranks", "weight_files")
_POSIX_ONLY += ("checkpoint_crashes", "checkpoint_ranks", "checkpoint_xla")
collect_ignore = [f"integration_tests/test_{name}.py" for name in _POSIX_ONLY if os.name != "posix"]
