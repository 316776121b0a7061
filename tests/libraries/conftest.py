import pytest


@pytest.fixture(autouse=True)
def _own_exports(tmp_path, monkeypatch):
    """Exports of checkpoints stay out of the user's cache."""
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
