"""Comparing what is read today with what a release stored."""


def holds(new, old):
    """Whether `new` has all of `old`. A mapping may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old
