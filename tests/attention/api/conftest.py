from support.host import no_switches

__all__ = ["no_switches"]
