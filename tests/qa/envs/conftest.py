import os

import pytest
import tiny_wheels
from tiny_project import TinyProject


@pytest.fixture
def project(tmp_path, monkeypatch):
    return TinyProject(tmp_path, monkeypatch)


@pytest.fixture
def index(project):
    """The project's wheels on a loopback index, in place of its wheelhouse."""
    with tiny_wheels.serve_index(project.wheels) as address:
        project.use_index(address)
        yield address


@pytest.fixture(scope="session")
def packed_backends(tmp_path_factory):
    return tiny_wheels.repack(
        tmp_path_factory.mktemp("backends"), "hatchling", "editables", "setuptools", "wheel"
    )


@pytest.fixture
def backends(project, packed_backends):
    """The real hatchling and setuptools, among the project's wheels."""
    for wheel in packed_backends.iterdir():
        os.link(wheel, project.wheels / wheel.name)
