#!/bin/sh
# Run a script on this host: launch/local.sh RANKS script.py [arguments ...]
# PYTHON picks the interpreter. By default it is the checkout's .venv if `make` has built one, or else python3.
set -eu
[ $# -ge 2 ] || { echo "usage: $0 RANKS script.py [arguments ...]" >&2; exit 2; }
default="$(dirname "$0")/../.venv/bin/python"
[ -x "$default" ] || default=python3
exec "${PYTHON:-$default}" -m mpicoll run -n "$@"
