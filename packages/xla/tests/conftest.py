import os

# The tests run on the real runtime: its CPU device, unless the environment names another.
if os.environ.setdefault("PJRT_DEVICE", "CPU") == "CPU":
    # XLA's own passes stay. LLVM's would take most of the tests' time.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
