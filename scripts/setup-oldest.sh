#!/bin/sh
# Makes .venv-oldest with the oldest versions that setup.cfg admits. It needs micromamba, for a CPU build of torch 2.9.
set -eu
rm -rf .venv-oldest
micromamba create --yes --quiet --prefix ./.venv-oldest --channel conda-forge python=3.10 pip pytorch-cpu=2.9.1
# Each lower bound becomes a pin.
sed -nE '/^ +torch>=/d; s/^ +([a-z-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' setup.cfg > .venv-oldest/constraints.txt
.venv-oldest/bin/python -m pip install --quiet --constraint .venv-oldest/constraints.txt \
    --editable '.[recipes,diffusion,llm,deepspeed,dev]'
