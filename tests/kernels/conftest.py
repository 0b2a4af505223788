import pytest


@pytest.fixture(params=["cpu", "triton"])
def backend(request):
    """Here only the fused backends are tested; the reference is what they are compared with."""
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param
