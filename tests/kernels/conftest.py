import pytest


@pytest.fixture(autouse=True)
def _with_kernels_for_small_tensors(monkeypatch):
    for limit in ("cpu_convolution.FEWEST_VALUES", "cpu_linear._FEWEST_PRODUCTS", "conv_norm._PIXELS_PER_CHANNEL"):
        monkeypatch.setattr(f"parfocal.kernels.{limit}", 1)
