from adopt.conftest import user

__all__ = ["user"]
