#!/bin/bash
# usage: sbatch slurm.sh JOB.yaml
#        sbatch slurm.sh -n 8:16 --set resources.gpus=1 -- python train.py
#
# It needs troupe on the PATH, and a working folder that the nodes share. See docs/slurm.md.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1

# All of each node's CPUs and GPUs, and all of its memory.
#SBATCH --exclusive
#SBATCH --mem=0

# Go on when a node is lost.
#SBATCH --no-kill

# Take a checkpoint two minutes before the time limit, and go on when there is time again. Slurm signals every
# process, and SIGURG harms none of them.
#SBATCH --signal=URG@120
#SBATCH --requeue
#SBATCH --open-mode=append

out=results-$SLURM_JOB_ID
srun --no-kill --kill-on-bad-exit=0 --wait=0 troupe run --out "$out" "$@"
status=$?

# srun fails if any of its tasks was lost, even though the run went on.
grep -qs '^{"event": "end".*"state": "succeeded"' "$out/events.jsonl" || exit $status
