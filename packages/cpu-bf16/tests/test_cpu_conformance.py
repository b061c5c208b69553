import functools

import pytest

import halfstep
from halfstep.testing import BackendTests


@pytest.mark.usefixtures("no_product_is_tiny")
class TestConformance(BackendTests):
    @pytest.fixture
    def make_backend(self):
        return functools.partial(halfstep.get_backend, "cpu-bf16", fast_path=True)
