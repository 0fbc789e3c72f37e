"""The entry points at which the witness sees the stand-in."""


def fwd(q):
    pass


def bwd(dout):
    pass
