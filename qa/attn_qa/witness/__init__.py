"""What runs inside the user's processes. It is copied out as `attn_qa_plugin`, and needs only Python 3.10.

A .pth file or a sitecustomize module calls `start` in every Python process of a run.
"""

_started = False


def start() -> None:
    global _started
    from . import events

    if _started or not events.SETTINGS:
        return
    _started = True
    from . import helpers, hooks, ranks

    if "helper_folders" in events.SETTINGS:
        helpers.install()
    hooks.install()
    number, size = ranks.rank()
    if size or events.SETTINGS.get("command"):  # So that a process which calls nothing is still known.
        from . import attempts

        events.write("process", rank=number, world=size, attempt=attempts.label(attempts.current[0]))
