#!/usr/bin/env bash
# Install the committed project from a wheel and from a git URL, each into a fresh environment
# outside the checkout, and run the demo there. PYTHON chooses the interpreter.
set -euo pipefail
repository="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

for way in wheel git; do
    "${PYTHON:-python3}" -m venv "$way"
    target="git+file://$repository"
    if [ "$way" = wheel ]; then
        git clone --quiet "$repository" source
        "$way/bin/pip" wheel --quiet --no-deps --wheel-dir dist ./source
        target="$(echo dist/*.whl)"
    fi
    "$way/bin/pip" install --quiet "$target"
    "$way/bin/python" -c 'import importlib.resources as r; assert (r.files("shardpipe") / "py.typed").is_file()'
    "$way/bin/python" -c 'from shardpipe import kernels; print("Kernels:", kernels.status)'
    "$way/bin/shardpipe" demo "$way-demo"
    for kind in detection images; do
        "$way/bin/shardpipe" demo --kind "$kind"
    done
    # A plain install names the extra that the last demo needs.
    { "$way/bin/shardpipe" demo --kind text 2>&1 || true; } | grep -F 'pip install ".[text]"'
    "$way/bin/shardpipe" preview "$way-demo/shards/train" --out "$way.html"
    "$way/bin/pip" install --quiet "./source[text]"
    "$way/bin/shardpipe" demo --kind text
    echo "The install from a $way works."
    rm -rf "$way"
done
