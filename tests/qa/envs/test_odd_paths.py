from tiny_wheels import build_wheel


def test_a_home_and_a_wheelhouse_may_have_spaces_and_any_letters(project):
    project.wheels = project.wheels.rename(project.folder / "our wheels ü")
    project.set(ATTN_QA_HOME=project.folder / "a home ü", ATTN_QA_WHEELHOUSE=project.wheels)
    wheel = build_wheel(project.root, "flash-attn", "2.8.3")
    project.configure(
        generation="fa2", external=[{"name": "flash-attn", "version": "2.8.3", "wheel": wheel.name}]
    )
    project.wheel("other")
    project.lock("other")
    assert project.prepare().versions == {"flash-attn": "2.8.3", "other": "1.0"}
    project.set(ATTN_QA_HOME=project.folder / "a#b")
    assert "has a `#`" in project.broken()


def test_a_home_with_a_colon_is_named_as_the_cause(project):
    project.set(ATTN_QA_HOME=project.folder / "a:b")
    project.lock()
    assert "has a colon, so a venv in it cannot be put on PATH" in project.broken()
