import os
import subprocess
import sys

import pytest
import tiny_wheels
from tiny_project import evaluate

TORCH = {
    "torch/__init__.py": "import sys\nTUNED = True\ndef main(): print(sys.prefix)",
    "torch-2.11.0+tuned.dist-info/entry_points.txt": "[console_scripts]\ntorchrun = torch:main",
}


def snapshot(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture
def image(project):
    """A venv with its own torch, an older numpy and typing-extensions, and another FlashAttention."""
    folder, own = project.folder / "image", project.folder / "own"
    tiny_wheels.build_wheel(own, "torch", "2.11.0+tuned", TORCH, requires=["cuda[blas]", "typing-extensions"])
    tiny_wheels.build_wheel(own, "cuda", requires=["cublas; extra == 'blas'"], extras=["blas"])
    tiny_wheels.build_wheel(own, "cublas", files={"nvidia/cublas.py": ""})
    for name in ("numpy", "typing-extensions", "flash-attn", "nvidia-cutlass-dsl", "pandas"):
        tiny_wheels.build_wheel(own, name)
    subprocess.run([sys.executable, "-m", "uv", "venv", "-q", "-p", sys.executable, folder], check=True)
    project.uv("pip", "install", "-p", folder / "bin/python", *own.iterdir())

    project.wheel("torch", "2.11.0", requires=["nccl", "typing-extensions"])
    for name in ("nccl", "numpy", "typing-extensions"):
        project.wheel(name, "2.0")
    project.wheel("frontend", files={"nvidia/frontend.py": ""}, requires=["torch>=2.11"])
    project.configure(borrow=["numpy"])
    project.lock("frontend", "numpy")
    project.set(ATTN_QA_TORCH="image", ATTN_QA_IMAGE_PYTHON=folder / "bin/python")
    return folder


def test_only_torch_its_dependencies_and_the_borrow_list_show(project, image):
    before = snapshot(image)
    venv = project.prepare()
    assert venv.borrowed.keys() == {"torch", "cuda", "cublas", "typing-extensions", "numpy"}
    assert venv.versions.keys() - venv.borrowed.keys() == {"frontend"}
    assert evaluate(
        venv, "[load('torch').TUNED, bool(load('nvidia.cublas') and load('nvidia.frontend'))]"
    ) == [True, True]
    hidden = "['flash_attn', 'nvidia_cutlass_dsl', 'pandas']"
    assert evaluate(venv, f"list(map(load('importlib.util').find_spec, {hidden}))") == [None] * 3
    assert subprocess.check_output([venv.path / "bin/torchrun"], text=True).strip() == str(venv.path)
    assert "torch 2.11.0+tuned (locked: 2.11.0)" in venv.concessions["image_torch"]
    assert "numpy 1.0 (locked: 2.0)" in venv.concessions["image_torch"]
    assert project.prepare().reused

    project.set(ATTN_QA_TORCH=None)
    plain = project.prepare()
    assert (plain.versions["torch"], plain.concessions) == ("2.11.0", {})
    assert snapshot(image) == before


def test_the_images_python_is_found_on_the_path(project, image, capsys):
    project.set(ATTN_QA_IMAGE_PYTHON=None, PATH=image / "bin")
    assert str(image) not in project.prepare().concessions["image_torch"]  # Results are published.
    assert f"Borrowing 5 packages from {image}/bin/" in capsys.readouterr().err
    project.set(PATH=os.devnull)
    assert "has no torch. Set ATTN_QA_IMAGE_PYTHON" in project.broken()
    project.set(ATTN_QA_IMAGE_PYTHON=image / "gone")
    assert "No such file" in project.broken()


def test_an_image_that_moves_is_borrowed_afresh_and_checked(project, image):
    project.prepare()
    older = tiny_wheels.build_wheel(project.folder, "torch", "2.10.0")
    project.uv("pip", "install", "-p", image / "bin/python", older)
    assert "frontend 1.0 requires torch>=2.11, and the image has 2.10.0" in project.broken()


def test_a_slim_wheelhouse_suffices_even_when_the_images_dependency_is_too_old(project, image):
    project.wheel("pydantic", requires=["typing-extensions>=2"])
    project.lock("frontend", "numpy", "pydantic")
    slim = project.folder / "slim"
    project.succeeds("wheelhouse", slim, "--image")
    assert {wheel.name.split("-")[0] for wheel in slim.iterdir()} == {
        "frontend",
        "pydantic",
        "typing_extensions",
    }
    project.set(ATTN_QA_WHEELHOUSE=slim)
    venv = project.prepare()
    assert venv.versions["typing-extensions"] == "2.0"
    assert "typing-extensions" not in venv.borrowed


def test_an_overridden_dependency_of_torch_comes_from_the_lock(project, image):
    project.configure(overrides=["typing_extensions==2.0", "torch==2.11.0"])
    project.lock("frontend")
    project.succeeds("wheelhouse", slim := project.folder / "slim", "--image")
    assert {wheel.name.split("-")[0] for wheel in slim.iterdir()} == {"frontend", "typing_extensions"}
    project.set(ATTN_QA_WHEELHOUSE=slim)
    venv = project.prepare()
    assert (venv.versions["torch"], venv.versions["typing-extensions"]) == ("2.11.0+tuned", "2.0")
    assert project.prepare().reused


def test_an_overridden_package_under_borrow_comes_from_the_image(project, image):
    project.configure(overrides=["numpy==2.0"], borrow=["numpy"])
    project.lock("frontend", "numpy")
    assert project.prepare().borrowed["numpy"] == "1.0"


def test_an_environment_without_torch_borrows_nothing(project, image):
    project.lock("numpy")
    venv = project.prepare()
    assert (venv.versions, venv.concessions) == ({"numpy": "2.0"}, {})


def test_an_external_package_under_borrow_comes_from_the_image(project, image):
    external = [{"name": "flash-attn", "version": "2.8.3"}]
    project.configure(generation="fa2", external=external, borrow=["flash-attn"])
    project.lock("frontend")
    venv = project.prepare()
    assert (venv.borrowed["flash-attn"], venv.manifests) == ("1.0", ())
    assert "flash-attn 1.0 (locked: 2.8.3)" in venv.concessions["image_torch"]
    assert project.prepare().reused
