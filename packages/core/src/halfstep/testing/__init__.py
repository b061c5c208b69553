"""The conformance suite, which checks a backend on its real device against plain fp32 PyTorch.

Run it with `halfstep check NAME`, or under pytest:

    class TestMyBackend(halfstep.testing.BackendTests):
        @pytest.fixture
        def make_backend(self):
            return functools.partial(halfstep.get_backend, "my-backend")
"""

from halfstep.testing._suite import BackendTests, CheckResult, run_checks

__all__ = ["BackendTests", "CheckResult", "run_checks"]
