import pytest
from ci_project import CiProject
from tiny_project import TinyProject

from attn_qa import masking
from attn_qa.masking.known import Known


@pytest.fixture(autouse=True)
def no_secret_is_known(monkeypatch):
    monkeypatch.setattr(masking, "_known", Known())


@pytest.fixture
def project(tmp_path, monkeypatch):
    return TinyProject(tmp_path, monkeypatch)


@pytest.fixture
def ci(tmp_path, capsys, monkeypatch):
    project = CiProject(tmp_path / "project", capsys)
    monkeypatch.chdir(project.root)
    return project
