import pytest

from tests.released.releases import FIRST, SECOND, Release


@pytest.fixture(params=[FIRST, SECOND])
def release(request):
    return Release(request.param)


@pytest.fixture
def second():
    return Release(SECOND)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The cache that a release and this checkout share. Both work in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "ours"))
    monkeypatch.setenv("OUTRIDER_ISA", "portable")  # the only kernels that a release has here
    return tmp_path / "ours"
