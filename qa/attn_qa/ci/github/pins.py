"""The commit of each action. A newer one that Dependabot has written into the workflow stays."""

import re

from packaging.version import Version

Pins = dict[str, tuple[str, str]]  # The commit and the release, by action.

ACTIONS: Pins = {
    "actions/checkout": ("3d3c42e5aac5ba805825da76410c181273ba90b1", "v7.0.1"),
    "astral-sh/setup-uv": ("c771a70e6277c0a99b617c7a806ffedaca235ff9", "v9.0.0"),
    "actions/upload-artifact": ("043fb46d1a93c77aae656e7c1c64a875d1fc6a0a", "v7.0.1"),
    "actions/download-artifact": ("3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c", "v8.0.1"),
}
_PIN = re.compile(r"^ *(?:- )?uses: (\S+)@([0-9a-f]{40}) +# (v\d+(?:\.\d+)*) *$", re.MULTILINE)


def with_pins(text: str, earlier: str) -> str:
    """`text` names each action by our own commit. `earlier` is the workflow that it replaces."""
    newest = dict(ACTIONS)
    for action, commit, release in _PIN.findall(earlier):
        if action in newest and Version(release) > Version(newest[action][1]):
            newest[action] = commit, release
    for action, (commit, release) in newest.items():
        text = text.replace(
            f"uses: {action}@{ACTIONS[action][0]}\n", f"uses: {action}@{commit} # {release}\n"
        )
    return text
