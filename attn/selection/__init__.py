"""Which backend runs a call: a pure function of the call, the GPU and the installed stack."""
