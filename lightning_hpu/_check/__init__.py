"""Runs a user's script for a few steps, for `lightning-hpu check`."""
