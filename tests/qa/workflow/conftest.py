from adoption.conftest import user

__all__ = ["user"]
