# hydra/launcher=slurm: one Slurm job for each run, requeued at its time limit or on preemption.
# hydra.launcher. also takes partition, account, qos and array_parallelism (jobs at once).
defaults:
  - submitit_slurm

gpus_per_node: 1
tasks_per_node: 1  # with several GPUs too: the job starts its own DDP processes
cpus_per_task: 8
mem_gb: 48
timeout_min: 1440
signal_delay_s: 300  # time to end a step and save
max_num_timeout: 100
additional_parameters:
  requeue: true
setup:
  # From Slurm 22.05, srun gives a task one CPU whatever sbatch was asked for, unless this is set.
  - '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"'
