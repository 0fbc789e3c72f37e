"""`attn-qa run`: the witness around any command, with no matrix and no environment of ours."""
