# Version 1 of the sweep file, with every top-level key. Never edit it: later releases must read it.
version: 1
name: every-key
objective: [parameters, throughput]
workload: command
family: gpt
stack: megatron-lm-2023
command: torchrun --nproc-per-node {gpus} pretrain_gpt.py {args} --save {checkpoint_dir}
options: {}
budget: {gpu: A100-80GB, gpus: 16, mem: 70G, gpus-per-node: 8, network-gbps: 400, headroom: 1G}
fixed: {bf16: true, seq-length: 1024, vocab-size: 32000}
search:
  gpus: [8, 16]
  num-layers: {min: 8, max: 64, step: 8}
  lr: {min: 1e-5, max: 1e-3, log: true}
start-with:
  - {num-layers: 16, hidden-size: 2048}
sampler: tpe
seed: 7
tolerance: 2%
prune: false
trials: 20
time-limit: 8h
device-hours: 100
trial-timeout: 20m
retries: 1
final-run: {train-samples: 10K, timeout: "2:00:00", on-cpu: true}
keep-checkpoints: all
reference: {name: Last term, parameters: 1.5B}
executor: {kind: slurm, partition: gpu, account: lab, max-jobs: 2, setup: [module load cuda]}
env: {NCCL_DEBUG: WARN}
