import pytest

from tests.jobs.conftest import data, model  # noqa: F401  (the same job is run on a device)
from tests.remote.support import Faulty


@pytest.fixture
def faulty(device, tmp_path):
    return Faulty(tmp_path / "python")
