"""Comparisons with the peers. Each module has `run(device)`, which yields `harness.Result`s."""
