"""Why the gate runs, and what the CI system says of its jobs."""

from dataclasses import dataclass, field

from attn_qa.model.fields import Trigger


@dataclass(frozen=True)
class Event:
    trigger: Trigger
    commit: str
    labels: frozenset[str] = field(default_factory=frozenset)
    base: str | None = None  # The revision whose coverage must be kept.
    from_fork: bool = False
    is_draft: bool = False
    job_results: dict[str, str] | None = None  # How each of its own jobs ended, if the CI system says.
    other_jobs: tuple[str, ...] = ()  # Those that must succeed and run no suite.
    pools: dict[str, str] = field(default_factory=dict)  # Which of its own jobs runs each of ours.

    def has_label(self, label: str) -> bool:
        return label.casefold() in self.labels
