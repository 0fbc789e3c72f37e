from witness.conftest import witnessed

__all__ = ["witnessed"]
