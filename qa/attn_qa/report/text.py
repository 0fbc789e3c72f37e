"""Making text from outside safe to print."""

from attn_qa.masking import mask
from attn_qa.process import spell_out


def printable(text: str) -> str:
    """With its secrets masked, and its control characters spelled out."""
    return spell_out(mask(text))


def clip(text: str, characters: int = 2000) -> str:
    """Keep both ends: a message starts with what failed, and a log ends with why."""
    text, half = mask(text), characters // 2
    return text if len(text) <= characters else f"{text[:half]} [...] {text[-half:]}"
