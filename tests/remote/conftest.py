import pytest

from tests.jobs.support import write_job
from tests.remote.support import Faulty


@pytest.fixture
def model(tmp_path):
    return write_job(tmp_path)


@pytest.fixture
def data(model):
    return model.with_name("data.npz")


@pytest.fixture
def faulty(device, tmp_path):
    return Faulty(tmp_path / "python")
