#!/bin/sh
# Run a script on the hosts that a file lists: launch/hostfile.sh HOSTFILE RANKS script.py [arguments ...]
# A line of the file is `name`, `name:4` or `name slots=4`. Each host needs Python and the script at the same paths.
set -eu
[ $# -ge 3 ] || { echo "usage: $0 HOSTFILE RANKS script.py [arguments ...]" >&2; exit 2; }
hostfile=$1 ranks=$2
shift 2
exec "$(dirname "$0")/local.sh" "$ranks" --hostfile="$hostfile" "$@"
