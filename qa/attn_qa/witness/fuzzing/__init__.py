"""The part of `attn-qa fuzz` that runs in the user's Python: write a case as a program, run it, judge it.

`case`, `subject` and `program` import no torch, since attn-qa uses them too.
"""
