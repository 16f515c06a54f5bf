#!/bin/sh
# A CI gate: fails if the candidate is over 5% slower than the release on any class of device, or gives other outputs.
# It needs BENCHFLEET_LOGIN, from `benchfleet login TOKEN --name ci --print`.
#
#   examples/gate.sh release.onnx candidate.onnx [more flags]
set -u
release=$1 candidate=$2
shift 2
rm -f verdict.md verdict.xml # an earlier run's

benchfleet compare "$release" "$candidate" --on all --pick one-per:class --check-outputs \
  --tag "commit=$(git rev-parse --short HEAD 2> /dev/null || echo unknown)" \
  --markdown verdict.md --junit verdict.xml "$@"
status=$?

# GitHub Actions shows this file on the run's page.
[ -f verdict.md ] && cat verdict.md >> "${GITHUB_STEP_SUMMARY:-/dev/null}"
[ $status = 6 ] && echo "The lab failed, not the model: run this job again." >&2
exit $status
