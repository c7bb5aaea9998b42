"""The fit of `lightning-hpu estimate` to published measurements, and its answers for the presets."""
