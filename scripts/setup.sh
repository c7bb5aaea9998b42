#!/bin/sh
# Makes .venv with every extra. The vendor's torch is used where there is one, and never replaced.
set -eu
python=${PYTHON:-python3}
"$python" -m venv .venv

vendor_site=$("$python" -c '
import importlib.metadata, importlib.util
if importlib.util.find_spec("habana_frameworks"):
    for name in ("torch", "habana-torch-plugin"):
        print(importlib.metadata.distribution(name).locate_file(""))
')
if [ -n "$vendor_site" ]; then
    site=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    echo "$vendor_site" > "$site/gaudi.pth"
    torch=$("$python" -c 'import importlib.metadata; print(importlib.metadata.version("torch"))')
else
    torch=2.13.0
    .venv/bin/python -m pip install --quiet "torch==$torch"
fi
echo "torch==$torch" > .venv/constraints.txt
.venv/bin/python -m pip install --quiet --constraint .venv/constraints.txt --editable '.[recipes,diffusion,llm,deepspeed,dev]'
