"""Search every call's answers for NaN and infinity, in one launch and with no wait for the GPU."""
