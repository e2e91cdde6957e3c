#!/usr/bin/env bash
# Usage: tools/pillow_simd.sh [PYTHON]
# Replaces Pillow with Pillow-SIMD in the environment of PYTHON (by default, python3).
set -euo pipefail
python="${1:-python3}"
exit_with_error() { echo "Error: $1. Pillow is unchanged." >&2; exit 1; }

command -v "$python" > /dev/null || exit_with_error "$python was not found"
[[ "$(uname -m)" == x86_64 ]] || exit_with_error "Pillow-SIMD needs an x86-64 processor"
compiler="${CC:-cc}"
if grep -qsw avx2 /proc/cpuinfo; then compiler+=" -mavx2"; fi

wheels="$(mktemp -d)"
trap 'rm -rf "$wheels"' EXIT
# Build before removing anything. Skip pip's cache, whose wheel may be for another processor.
CC="$compiler" "$python" -m pip wheel -q --no-cache-dir --no-deps -w "$wheels" "pillow-simd>=11.3" ||
    exit_with_error "the build failed; it needs a C compiler and the headers of Python, libjpeg and zlib"

# Both own the directory PIL, so installing one over the other leaves a mix of their files.
"$python" -m pip uninstall -qqy pillow pillow-simd
"$python" -m pip install -q --no-deps --ignore-installed "$wheels"/*.whl
"$python" - <<'PYTHON'
import PIL.features

assert ".post" in PIL.__version__, f"another Pillow comes first, at {PIL.__path__[0]}"
print(f"Pillow-SIMD {PIL.__version__} is in use. Installing a package that needs Pillow will undo this.")
formats = {"webp": "WebP", "libtiff": "compressed TIFF", "jpg_2000": "JPEG 2000", "avif": "AVIF"}
if missing := [name for feature, name in formats.items() if not PIL.features.check(feature)]:
    print(f"It cannot read {', '.join(missing)}. For those, install their -dev packages and run this again.")
PYTHON
