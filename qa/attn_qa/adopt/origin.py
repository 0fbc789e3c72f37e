"""Where this attn-qa came from, so that CI can install the same one. No index has it by name."""

from importlib import metadata
from pathlib import Path

from attn_qa.installed import source_path, source_url
from attn_qa.masking import mask
from attn_qa.watch.variables import without_credentials


def find_origin(root: Path) -> str | None:
    """None if CI cannot reach it without a secret, or if it runs from a checkout."""
    for installed in metadata.distributions(name="attn-qa"):
        if not (path := source_path(installed)):
            url = source_url(installed)
            return f"attn-qa @ {url}" if url and url == mask(without_credentials(url)) else None
        if path.is_dir() and path.is_relative_to(root.resolve()):
            return f"./{path.relative_to(root.resolve())}"
    return None
