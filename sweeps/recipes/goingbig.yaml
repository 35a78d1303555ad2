# The biggest GPT that trains, and saves its checkpoint, on two A100 40GB cards.
# The task is the "going big" exercise of NVIDIA's Megatron bootcamp.
version: 1
name: goingbig
objective: parameters
workload: gpt
budget: {gpus: 2, mem: 40G}

fixed:
  fp16: true
  recompute-granularity: full
  seq-length: 512
  vocab-size: 32000
  # The text is synthetic until this names a Megatron .bin/.idx corpus. It is split 949,50,1.
  # data-path: ~/data/corpus_text_document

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
reference: {name: "The exercise's author, by hand", parameters: 1678053376}
executor: {kind: local}
