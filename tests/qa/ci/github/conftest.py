from report.conftest import project

__all__ = ["project"]
