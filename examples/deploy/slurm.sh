#!/bin/bash
# usage: sbatch slurm.sh JOB.yaml     Starts a cluster on the allocation, trains the job, and fetches its results.
# It needs troupe on the PATH, and a working folder that the nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
set -euo pipefail

state=$PWD/troupe-$SLURM_JOB_ID
export TROUPE_CLUSTER=$state/cluster.yaml
troupe scheduler --state "$state" --listen "${TROUPE_LISTEN:-0.0.0.0:0}" &
scheduler=$!
trap 'kill ${nodes:-} $scheduler; wait' EXIT
until [[ -e $TROUPE_CLUSTER ]]; do
    kill -0 $scheduler
    sleep 0.1
done

srun --kill-on-bad-exit=0 troupe node &
nodes=$!

job=$(troupe submit "$1")
status=0
troupe wait "$job" || status=$?
troupe fetch "$job" --out "results-$SLURM_JOB_ID"
exit $status
