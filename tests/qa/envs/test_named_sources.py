"""What a project names is what gets installed, although the index has a stranger's package of that name."""

import shutil

import pytest
import tiny_wheels
from tiny_project import commit_all, evaluate
from tiny_wheels import build_wheel, write_package

from attn_qa import envs

OURS = {"our_rope/__init__.py": "OURS = True"}
LOCAL_SOURCE = '[tool.uv.sources]\nour-rope = {path = "libs/rope"}'


@pytest.fixture(autouse=True)
def stranger(project, index):
    for version in ("1.0", "9.0"):
        project.wheel("our-rope", version, {"our_rope/__init__.py": "OURS = False"})
    project.wheel("model", requires=["our-rope"])


@pytest.fixture
def private(project):
    """A second index, with our package and an older `model` that nobody should take from it."""
    build_wheel(project.folder / "private", "our-rope", files=OURS)
    build_wheel(project.folder / "private", "model", "0.1")
    with tiny_wheels.serve_index(project.folder / "private") as address:
        yield address


def configure_uv(project, settings, requires=("our-rope",)):
    write_package(project.root, "mine", requires=requires, settings=settings)


def is_ours(project):
    return evaluate(project.prepare(), "load('our_rope').OURS")


def go_offline(project):
    project.succeeds("wheelhouse", project.folder / "carried")
    shutil.rmtree(project.folder / "private", ignore_errors=True)
    project.set(ATTN_QA_WHEELHOUSE=project.folder / "carried", ATTN_QA_HOME=project.folder / "other")
    project.set(UV_CACHE_DIR=project.folder / "empty")


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        (LOCAL_SOURCE, "model"),
        ('[tool.uv.sources]\nour-rope = {path = "libs/rope", editable = true}', "our-rope>=1"),
        ('[tool.uv]\nworkspace.members = ["libs/*"]\nsources.Our_Rope = {workspace = true}', "our-rope"),
        ("", "-e libs/rope"),
        ("", "our-rope @ ./libs/rope"),
    ],
)
def test_a_local_package_is_installed(project, settings, asked):
    write_package(project.root / "libs/rope", "our-rope")
    configure_uv(project, settings)
    project.lock(asked)
    assert str(project.folder) not in project.lock_file.read_text()
    assert is_ours(project)


def test_a_package_with_only_a_setup_py_is_known_by_its_name(project, backends):
    setup = "import setuptools\nsetuptools.setup(name='our' + '_rope', version='1', py_modules=['our_rope'])"
    project.write("libs/rope/setup.py", setup)
    project.write("libs/rope/our_rope.py", "OURS = True")
    project.lock("model", "./libs/rope")
    assert project.prepare().versions == {"model": "1.0", "our-rope": "1"}


@pytest.mark.parametrize("asked", ["our-rope", "model"])
def test_an_explicit_index_serves_its_package_and_no_other(project, private, asked):
    index = f'[[tool.uv.index]]\nname = "ours"\nurl = "{private}"\nexplicit = true\n'
    configure_uv(project, f'{index}[tool.uv.sources]\nour-rope = {{index = "ours"}}')
    project.lock(asked, "model")
    assert "127.0.0.1" not in project.lock_file.read_text()
    assert is_ours(project)
    assert project.prepare().versions["model"] == "1.0"
    if asked == "model":
        go_offline(project)
        assert is_ours(project)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pyproject.toml", '[[tool.uv.index]]\nurl = "{}"'),
        ("pyproject.toml", '[[tool.uv.index]]\nurl = "{}"\ndefault = true'),
        ("uv.toml", 'extra-index-url = ["{}"]'),
        ("uv.toml", 'find-links = ["../private"]'),
        ("envs/more.in", "--extra-index-url {}"),
        ("envs/more.in", "--find-links ../../private"),
    ],
)
def test_a_named_index_comes_before_a_strangers_higher_version(project, private, file, text):
    project.write("envs/more.in", "")
    project.write(file, text.format(private))
    project.lock("-r more.in", "our-rope")
    assert is_ours(project)


def test_a_git_source_stays_on_its_commit(project):
    upstream = write_package(project.folder / "upstream", "our-rope")
    commit = commit_all(upstream)
    configure_uv(project, f'[tool.uv.sources]\nour-rope = {{git = "{upstream.as_uri()}", branch = "main"}}')
    project.lock("our-rope")
    project.write("../upstream/our_rope/__init__.py", "OURS = 'moved'")
    commit_all(upstream)
    project.lock("our-rope", "model")
    assert envs.pinned_versions(project.matrix, "main")["our-rope"] == f"git {commit[:12]}"
    assert is_ours(project) is True


@pytest.mark.parametrize("named_in", ["in", "sources"])
def test_a_wheels_url_is_hashed_and_travels_in_a_wheelhouse(project, private, named_in):
    """As with FA2's released wheels, the file's name holds more of the version than its metadata."""
    name = "flash_attn-2.7.4.post1+cu12torch2.8cxx11abiTRUE-py3-none-any.whl"
    build_wheel(project.folder, "flash-attn", "2.7.4.post1").rename(project.folder / "private" / name)
    project.wheel("flash-attn", "2.8.3")
    url = f"{private.removesuffix('simple')}{name.replace('+', '%2B')}"
    configure_uv(project, f'[tool.uv.sources]\nflash-attn = {{url = "{url}"}}' * (named_in == "sources"))
    project.configure(generation="fa2")
    project.lock(f"flash-attn @ {url}" if named_in == "in" else "flash-attn")
    assert "--hash=sha256:" in project.lock_file.read_text()
    assert envs.pinned_versions(project.matrix, "main")["flash-attn"].startswith("2.7.4.post1+cu12")
    if named_in == "in":
        go_offline(project)
    assert project.prepare().versions == {"flash-attn": "2.7.4.post1"}


def test_a_local_wheel_that_is_replaced_makes_the_lock_stale(project):
    wheel = build_wheel(project.root / "wheels", "our-rope", files=OURS)
    project.lock(f"wheels/{wheel.name}")
    assert is_ours(project)
    build_wheel(project.root / "wheels", "our-rope", files={"our_rope/__init__.py": "OURS = 'new'"})
    assert "is another file than the locked one" in project.broken()
    project.succeeds("lock")
    assert is_ours(project) == "new"


def test_a_lock_made_without_the_settings_stays_current_unless_it_holds_a_stranger(project, private):
    project.lock("our-rope")
    digest = envs.lock_hash(project.matrix, "main")
    configure_uv(project, "[tool.uv]\ndefault-groups = []\npip.no-annotate = true")
    assert "kept" in project.succeeds("lock", "main")
    configure_uv(project, f'[[tool.uv.index]]\nurl = "{private}"')
    assert "made without the project's uv settings" in project.succeeds("lock", "--check")
    assert envs.lock_hash(project.matrix, "main") == digest
    assert "our-rope==9.0" in project.broken()
    configure_uv(project, LOCAL_SOURCE)
    assert "our-rope is to come from ./libs/rope, and an index's 9.0 is locked" in project.broken()


def test_constraints_and_overrides_hold_but_never_move_the_environments_own_pin(project):
    project.wheel("strict", requires=["our-rope==5"])
    configure_uv(project, '[tool.uv]\nconstraint-dependencies = ["our-rope<9"]')
    project.lock("model")
    assert envs.pinned_versions(project.matrix, "main")["our-rope"] == "1.0"
    configure_uv(project, '[tool.uv]\noverride-dependencies = ["our-rope>=1"]')
    assert "`uv settings " in project.fails("lock", "--check")
    project.write("envs/main.in", "strict\nour-rope==1.0")
    project.succeeds("lock", "--upgrade")
    assert project.prepare().versions == {"strict": "1.0", "our-rope": "1.0"}
    project.write("envs/main.in", "--no-config\nstrict")
    assert "our-rope==5" in project.fails("lock")


def test_a_source_that_cannot_be_followed_is_an_error(project, private):
    indexes = f'[[tool.uv.index]]\nname = "a"\nurl = "{private}"\nexplicit = true\n'
    choice = '[tool.uv.sources]\nour-rope = [{index = "a", extra = "gpu"}, {path = "rope", extra = "cpu"}]'
    project.write("envs/main.in", "our-rope")
    for settings, cause in [
        ('[tool.uv.sources]\nour-rope = {index = "b"}', "no index is named b"),
        ("[tool.uv.sources]\nour-rope = {workspace = true}", "no member of the workspace"),
        ("[tool.uv.sources]\nour-rope = 3", "uv's setting sources.our-rope"),
        (LOCAL_SOURCE, "libs/rope"),
        (indexes + choice, "for each of cpu, gpu"),
    ]:
        configure_uv(project, settings, requires=())
        assert cause in project.fails("lock")
    project.lock(f"--extra-index-url {private}", "our-rope")
    assert is_ours(project)


@pytest.mark.parametrize("line", ["flash-attn==2.7.4", "flash-attn @ ./flash_attn-2.8.3-py3-none-any.whl"])
def test_an_external_package_never_replaces_what_the_in_file_names(project, line):
    project.configure(generation="fa2", external=[{"name": "flash-attn", "version": "2.8.3"}])
    project.write("envs/main.in", line)
    assert "and the matrix has flash-attn 2.8.3 under `external`" in project.fails("lock")
