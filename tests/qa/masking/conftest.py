from files.conftest import ci, no_secret_is_known, project

__all__ = ["ci", "no_secret_is_known", "project"]
