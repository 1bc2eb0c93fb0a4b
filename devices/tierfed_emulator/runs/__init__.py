"""Saved runs: what each was made from, and whether it may be resumed, reused or averaged."""
