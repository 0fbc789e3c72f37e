"""Where this attn-qa came from, so that CI can install the same one. No index has it by name."""

import json
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname


def find_origin(root: Path) -> str | None:
    """From the record that installers keep of a direct URL (PEP 610). None if CI cannot reach it."""
    installed = next(iter(metadata.distributions(name="attn-qa")), None)  # None if run from a checkout.
    text = installed and installed.read_text("direct_url.json")
    if not text:
        return None
    record = json.loads(text)
    url = record["url"]
    fragment = f"#subdirectory={record['subdirectory']}" if "subdirectory" in record else ""
    if vcs := record.get("vcs_info"):
        return f"attn-qa @ {vcs['vcs']}+{url}@{vcs['commit_id']}{fragment}"
    if urlsplit(url).scheme != "file":
        return f"attn-qa @ {url}{fragment}"
    path = Path(url2pathname(urlsplit(url).path)).resolve()
    return (
        f"./{path.relative_to(root.resolve())}"
        if path.is_dir() and path.is_relative_to(root.resolve())
        else None
    )
