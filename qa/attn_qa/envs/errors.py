from attn_qa.errors import QaError


class BrokenEnvironment(QaError):
    """An environment cannot be locked, built or trusted. A suite that meets this ends `broken`."""
