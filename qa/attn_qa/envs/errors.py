from attn_qa.errors import QaError


class BrokenEnvironment(QaError):
    """An environment cannot be locked, built or trusted. A suite that meets this ends `broken`."""


def failed_audit(name: str, problems: list[str], advice: str = "") -> BrokenEnvironment:
    lines = [f"Environment {name} failed its audit:", *(f"- {problem}" for problem in problems), advice]
    return BrokenEnvironment("\n".join(lines).strip())
