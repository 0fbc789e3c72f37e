import pytest
from ci_project import CiProject


@pytest.fixture
def project(tmp_path, capsys):
    return CiProject(tmp_path / "project", capsys)
