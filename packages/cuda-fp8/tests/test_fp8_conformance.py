"""The conformance suite on torchao's emulation, and on the stand-in for Transformer Engine."""

import pytest
from fp8_helpers import RECIPES, backends_for

from halfstep.testing import BackendTests


class TestConformance(BackendTests):
    @pytest.fixture(params=RECIPES)
    def make_backend(self, request):
        with backends_for(request.param) as make:
            yield make
