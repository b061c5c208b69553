import pytest

from halfstep_cpu_bf16 import _kernels


@pytest.fixture
def no_product_is_tiny(monkeypatch):
    """Lets small, quick tensors take the path that large ones take."""
    monkeypatch.setattr(_kernels, "TINY", 0)
