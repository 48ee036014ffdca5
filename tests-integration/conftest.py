import pytest


@pytest.fixture
def any_size(monkeypatch):
    """Patched modules take the kernels on small inputs too."""
    monkeypatch.setattr("fusedops._patch.rule.SMALL", 0)
    monkeypatch.setattr("fusedops._patch.head.saves_memory", lambda *_: True)
