# BERT-Large pretraining on all 32 NeuronCores of one Trainium node, in both of its phases.
version: 1
name: bert-trainium
objective: throughput
workload: bert
budget: {instance: ml.trn1.32xlarge, neuron-cores: 32}

fixed:
  num-layers: 24
  hidden-size: 1024
  num-attention-heads: 16
  vocab-size: 30522
  max-position-embeddings: 512
  bf16: true
  micro-batch-size: 16
  global-batch-size: 16384  # 16 x 32 accumulation steps x 32 cores
  # The text is synthetic until this names NVIDIA-format HDF5 shards.
  # data-path: ~/data/bert-128

search:
  seq-length: [128, 512]  # with `data-path`, keep only the length of its shards

trials: 4
trial-timeout: 2h  # with room for a cold compilation
executor: {kind: local}
