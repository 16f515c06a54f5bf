#!/bin/bash
# Lends an allocation to a fleet until it is idle. Arguments go to benchfleet-agent, which must be on the PATH:
#
#     sbatch --gpus=1 agent.sbatch --token-file ~/invitation --leave-when-idle 30m
#
#SBATCH --job-name=benchfleet-agent
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --no-requeue
set -euo pipefail

# Each allocation is an agent of its own, so that two can share a node. A name has at most 63 characters.
name="${SLURMD_NODENAME:0:48}-$SLURM_JOB_ID"
home=$(mktemp -d --tmpdir "benchfleet-$name.XXXXXX")
[ ! -f agent.toml ] || cp agent.toml "$home"

tidy() {
  if [ -n "$(ls -A "$home/agent/spool" 2> /dev/null)" ]; then
    rm -rf "$home/agent/cache"
    mv -T "$home" "$PWD/benchfleet-$name"  # off the node, whose temporary files may go with the job
    echo "A result is not delivered yet. It is kept in $PWD/benchfleet-$name." >&2
  else
    rm -rf "$home"
  fi
}
trap tidy EXIT

# Not every cluster confines a job. Slurm names a job's GPUs in this variable, but leaves it be if there are none.
[ -n "${SLURM_JOB_GPUS:-}" ] || export CUDA_VISIBLE_DEVICES=
if [ "$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)" -gt "$SLURM_CPUS_ON_NODE" ]; then
  job=$SLURM_JOB_ID
  [ -z "${SLURM_ARRAY_JOB_ID:-}" ] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID  # one task's id is the whole array's
  ranges=$(scontrol --details show job "$job" | sed -n 's/.* CPU_IDs=\([0-9,-]*\).*/\1/p')
  # Slurm numbers CPUs by socket, then core, then thread. Linux need not.
  mapfile -t linux < <(lscpu --parse=SOCKET,CORE,CPU | grep -v '^#' | sort -t, -k1,1n -k2,2n -k3,3n | cut -d, -f3)
  cpus=
  for range in ${ranges//,/ }; do
    for id in $(seq "${range%-*}" "${range#*-}"); do cpus+=,${linux[id]}; done
  done
  taskset --cpu-list --pid "${cpus#,}" $$ > /dev/null
fi

benchfleet-agent --home "$home" --name "$name" --leave-when-idle 10m \
  --label "slurm_job=$SLURM_JOB_ID" --label "slurm_partition=$SLURM_JOB_PARTITION" "$@" &
agent=$!
trap 'kill "$agent" 2> /dev/null || true' TERM
# A signal ends the wait early, while the agent still delivers.
while kill -0 "$agent" 2> /dev/null; do wait "$agent" || true; done
wait "$agent"
