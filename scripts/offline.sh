#!/bin/sh
# Run a command in a network namespace that has only loopback, with Flower's and Ray's reporting turned off.
# It also gets a process namespace, so nothing that it starts outlives it.
set -eu
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 RAY_USAGE_STATS_ENABLED=0
exec unshare --net --map-root-user --pid --mount-proc --kill-child sh -c 'ip link set lo up && "$@"' sh "$@"
