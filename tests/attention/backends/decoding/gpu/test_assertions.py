"""Lengths that the host does not read are checked on the GPU. An assertion ends CUDA for its process."""

import multiprocessing

import pytest

from attention.backends.decoding.unread import FOLLOWED, VALUES, run

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["torch", "torch._dynamo", "triton"])


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((name, "captured") for name in VALUES),
        *(
            (name, "written unseen")
            for name in ("cache", "cache_on_sdpa", "pages", "pages_for_flash", "offsets", "appending")
        ),
        *((name, "compiled") for name in ("cache", "offsets")),
    ],
)
def test_good_values_are_followed_and_bad_ones_assert(name, how, tmp_path):
    process = _PROCESSES.Process(target=run, args=(name, how, tmp_path / "log"))
    process.start()
    process.join()
    said = (tmp_path / "log").read_text()
    assert "device-side assert" in said.partition(FOLLOWED)[2], said
    assert process.exitcode
