"""Where this attn-qa came from, so that CI can install the same one. No index has it by name."""

import json
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname


@dataclass(frozen=True)
class Origin:
    requirement: str
    wheel: Path | None = None  # To be copied to `requirement`, since CI cannot reach this machine's files.


def find_origin(root: Path) -> Origin | None:
    """From the record that installers keep of a direct URL (PEP 610)."""
    installed = next(iter(metadata.distributions(name="attn-qa")), None)  # None if run from a checkout.
    text = installed and installed.read_text("direct_url.json")
    if not text:
        return None
    record = json.loads(text)
    url, fragment = (
        record["url"],
        f"#subdirectory={record['subdirectory']}" if "subdirectory" in record else "",
    )
    if vcs := record.get("vcs_info"):
        return Origin(f"attn-qa @ {vcs['vcs']}+{url}@{vcs['commit_id']}{fragment}")
    if urlsplit(url).scheme != "file":
        return Origin(f"attn-qa @ {url}{fragment}")
    path = Path(url2pathname(urlsplit(url).path)).resolve()
    if path.suffix == ".whl":
        return Origin(f"./envs/{path.name}", path) if path.is_file() else None
    inside = path.is_relative_to(root.resolve())
    return Origin(f"./{path.relative_to(root.resolve())}") if inside else None
