"""What runs inside a suite's venv. It is copied there as `attn_qa_plugin`, and needs pytest alone.

A .pth file calls `start` in every Python process of a run: pytest, its workers and its ranks.
"""


def start() -> None:
    from . import events, helpers, hooks

    if events.SETTINGS:
        helpers.install()
        hooks.install()
