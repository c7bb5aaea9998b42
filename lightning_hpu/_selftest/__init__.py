"""The cases of `lightning-hpu selftest`."""
