import gc
import multiprocessing
import os
import signal

import pytest
from hypothesis import settings

# A shell has a job in the background ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# These rest on signals, limits on a file's size or a fork server, which Windows lacks.
_POSIX_ONLY = ("launch", "loop_machine_ranks", "weight_files")
_POSIX_ONLY += ("checkpoint_crashes", "checkpoint_ranks", "checkpoint_xla")
collect_ignore = [f"integration_tests/test_{name}.py" for name in _POSIX_ONLY if os.name != "posix"]

# What most ranks would otherwise import anew, for seconds at each launch. One may be absent.
_PRELOADED = ["torch", "torch._dynamo", "torch.distributed.fsdp", "pytest", "hypothesis"]
_PRELOADED += ["transformers.models.llama.modeling_llama", "peft"]


@pytest.fixture(scope="session", autouse=True)
def _shared_imports():
    gc.freeze()  # or each collection would walk all the libraries that the tests have imported
    with pytest.MonkeyPatch.context() as patch:
        preload = multiprocessing.set_forkserver_preload
        patch.setattr(multiprocessing, "set_forkserver_preload", lambda _: preload(_PRELOADED))
        yield
