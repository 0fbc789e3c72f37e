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
    import atexit

    from . import cuda, helpers, hooks, ranks, scripts, surroundings

    if events.SETTINGS.get("suite"):
        helpers.install()
        if events.SETTINGS["command"]:
            scripts.report()
    hooks.install()
    atexit.register(cuda.report_contexts)
    if events.SETTINGS.get("observe"):
        atexit.register(surroundings.report)
        atexit.register(cuda.report_use_by_child)
    number, size = ranks.rank()
    ranks.tell_children(size)
    if size or events.SETTINGS.get("command"):  # So that a process which calls nothing is still known.
        from . import attempts

        attempt = attempts.label(attempts.current[0])
        events.write("process", rank=number, world=size, outer_world=ranks.outer_world(), attempt=attempt)
