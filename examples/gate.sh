#!/bin/sh
# A pull request's gate: fails if the candidate is over 5% slower than the baseline, or gives other outputs.
#
#   examples/gate.sh BASELINE candidate.onnx [more flags of benchfleet compare]
#
# BASELINE is the alias of a stored job, a bundle, or the released model. A job's or bundle's own spec and kinds of
# device are used. A model is measured in pairs with the candidate, on one device of each class, which is more exact.
# For a fleet, set BENCHFLEET_LOGIN, from `benchfleet login TOKEN --name ci --print`.
set -u
baseline=$1 candidate=$2
shift 2
rm -f verdict.md verdict.xml # an earlier run's

case $baseline in
  *.bundle)
    job=$(benchfleet import "$baseline") || exit
    baseline=$(echo "$job" | awk 'NR == 1 { print $2 }') # not "last", which another job of this runner may change
    ;;
  hf://*) set -- --on all --pick one-per:class "$@" ;;
  *) [ -f "$baseline" ] && set -- --on all --pick one-per:class "$@" ;;
esac

benchfleet compare "$baseline" "$candidate" --check-outputs \
  --tag "commit=$(git rev-parse --short HEAD 2> /dev/null || echo unknown)" \
  --markdown verdict.md --junit verdict.xml "$@"
status=$?

# GitHub Actions shows this file on the run's page.
[ -f verdict.md ] && cat verdict.md >> "${GITHUB_STEP_SUMMARY:-/dev/null}"
[ $status = 6 ] && echo "The lab failed, not the model: run this job again." >&2
exit $status
