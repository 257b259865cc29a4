import pytest


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """For the whole module, so that one sweep can serve many tests."""
    return request.param
