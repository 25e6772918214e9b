"""What the compose files must say. `make image-test` builds and runs the image itself."""

from pathlib import Path

import pytest
import yaml

DOCKER = Path(__file__).parents[2] / "docker"


def services(name):
    return yaml.safe_load((DOCKER / name).read_text())["services"]


def test_one_service_builds_the_clusters_image_and_none_pulls_it():
    members = [
        each for each in services("compose.cluster.yaml").values() if each.get("image") == "torchkiln-ray"
    ]
    assert sorted(("build" in each, each["pull_policy"]) for each in members) == [(False, "never")] * 3 + [
        (True, "build")
    ]


@pytest.mark.parametrize(
    ("file", "service"), [("compose.yaml", "torchkiln"), ("compose.cluster.yaml", "server-2")]
)
def test_a_server_can_be_allowed_to_run_unconfined(file, service):
    assert (
        "${TORCHKILN_ALLOW_UNCONFINED" in services(file)[service]["environment"]["TORCHKILN_ALLOW_UNCONFINED"]
    )
