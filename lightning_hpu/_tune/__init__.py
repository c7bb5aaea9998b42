"""Finds the fastest mode and switches for a user's script, for `lightning-hpu tune`."""
