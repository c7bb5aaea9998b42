#!/bin/sh
# Makes .venv with every extra. The vendor's torch is used where there is one, and never replaced.
set -eu
python=${PYTHON:-python3}

# The lines of a .pth file that show .venv the vendor's packages, and the pip beside them.
vendor_paths=$("$python" -c '
import importlib.metadata, importlib.util, os, re
if importlib.util.find_spec("habana_frameworks"):
    torch = importlib.metadata.version("torch")
    if [int(part) for part in re.findall(r"\d+", torch)[:2]] < [2, 9]:
        raise SystemExit(f"This Gaudi software has torch {torch}. Use a release that has torch 2.9 or later.")
    for name in ("torch", "habana-torch-plugin"):
        folder = str(importlib.metadata.distribution(name).locate_file(""))
        print(f"import site; site.addsitedir({folder!r})")
    # The image has /root on PYTHONPATH, where a checkout named lightning_hpu would pass for the package.
    print(os.getcwd())
')

if "$python" -c 'import ensurepip' 2>/dev/null; then
    "$python" -m venv .venv
else # as in the vendor's Ubuntu image
    "$python" -m venv --without-pip .venv
fi
if [ -n "$vendor_paths" ]; then
    site=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    printf '%s\n' "$vendor_paths" > "$site/gaudi.pth"
fi
if ! .venv/bin/python -c 'import pip' 2>/dev/null; then
    echo "$python cannot give .venv a pip. Install its ensurepip module: on Ubuntu, apt install python3-venv." >&2
    exit 1
fi

if [ -n "$vendor_paths" ]; then
    torch=$("$python" -c 'import importlib.metadata; print(importlib.metadata.version("torch"))')
else
    torch=2.13.0
    .venv/bin/python -m pip install --quiet "torch==$torch"
fi
echo "torch==$torch" > .venv/constraints.txt
.venv/bin/python -m pip install --quiet --constraint .venv/constraints.txt --editable '.[recipes,diffusion,llm,deepspeed,dev]'
