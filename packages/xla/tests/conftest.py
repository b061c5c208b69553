import os

# The tests run on the real runtime: its CPU device, unless the environment names another.
os.environ.setdefault("PJRT_DEVICE", "CPU")
