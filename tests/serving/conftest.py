import pytest


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv("RANDORI_TOKEN", raising=False)
