from support.host import cpu_site, no_switches, site

__all__ = ["cpu_site", "no_switches", "site"]
