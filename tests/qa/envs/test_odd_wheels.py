"""Wheels that pip and uv install without complaint, and that the audit must not take for damage."""

import zipfile

from tiny_project import evaluate

NAMESPACE = "__path__ = __import__('pkgutil').extend_path(__path__, __name__)"


def test_an_empty_folder_is_no_stray_code_until_it_holds_a_file(project, capsys):
    with zipfile.ZipFile(project.wheel("black"), "a") as wheel:
        wheel.mkdir("black.libs")
    project.lock("black")
    folder = project.prepare().site_packages / "black.libs"
    assert folder.is_dir()
    assert project.prepare().reused
    (folder / "code.py").touch()
    assert not project.prepare().reused
    assert "no distribution owns black.libs" in capsys.readouterr().err


def test_packages_may_share_identical_files_namespaces_and_what_they_packed_by_accident(project):
    for name in ("alpha", "beta"):
        differing = dict.fromkeys(["tests/__init__.py", "tests/conftest.py", "LICENSE", "README.md"], name)
        project.wheel(
            name, files=differing | {"same.py": "A = 1", "shared/__init__.py": f"{NAMESPACE} # {name}"}
        )
    project.lock("alpha", "beta")
    assert project.prepare().versions.keys() == {"alpha", "beta"}
    assert project.prepare().reused


def test_a_record_that_was_wrong_when_published_is_accepted_and_edits_are_still_seen(project):
    path = project.wheel("alpha", files={"alpha.py": "VALUE = 1"})
    with zipfile.ZipFile(path) as wheel:
        members = {name: wheel.read(name) for name in wheel.namelist()} | {"alpha.py": b"VALUE = 2"}
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in members.items():
            wheel.writestr(name, content)
    project.lock("alpha")
    module = project.prepare().site_packages / "alpha.py"
    module.touch()
    assert project.prepare().reused
    module.write_text("VALUE = 3")
    assert evaluate(project.prepare(), "load('alpha').VALUE") == 2
