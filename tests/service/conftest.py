import pytest

from tests import models
from tests.service.postgres import running_postgres
from tests.service.server import Server
from torchkiln.service.store.files import StagedFile


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server") / "data", {"TORCHKILN_WORKERS": 2}) as running:
        yield running


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as url:
        yield url


@pytest.fixture(scope="session")
def mlp_file(tmp_path_factory):
    return models.save(*models.mlp(), tmp_path_factory.mktemp("models") / "mlp.pt2")


@pytest.fixture
def stage(tmp_path_factory):
    def staged(content):
        path = tmp_path_factory.mktemp("staged") / "file"
        path.write_bytes(content)
        return StagedFile.of(path)

    return staged
