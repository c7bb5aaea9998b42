"""Runs a user's script for a few steps, for `check`, `estimate` and `tune`."""
