# The biggest BERT that pretrains, and saves its checkpoint, on two A100 40GB cards.
version: 1
name: bert
objective: parameters
workload: bert
budget: {gpus: 2, mem: 40G}

fixed:
  fp16: true
  recompute-granularity: full
  seq-length: 512
  vocab-size: 30522

# Attention heads, and whatever else is neither fixed nor listed, are the planner's to choose.
search:
  tensor-model-parallel-size: [1, 2]
  pipeline-model-parallel-size: [1, 2]
  num-layers: {min: 2, max: 128}
  hidden-size: {min: 128, max: 8192, step: 64}
  micro-batch-size: [1, 2]
  global-batch-size: [4, 10, 20]  # each divides the final run's 100 samples

trials: 10
tolerance: 0.5%
final-run: {train-samples: 100}
executor: {kind: local}
