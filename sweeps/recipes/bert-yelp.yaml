# How does BERT-Base scale over NeuronCores, as it learns to give reviews one to five stars?
version: 1
name: bert-yelp
objective: throughput
workload: finetune
budget: {instance: ml.trn1.32xlarge, neuron-cores: 32}

options:
  model: google-bert/bert-base-cased
  # The examples are synthetic until these name yours, as CSV, TSV or JSON Lines.
  # train-file: ~/data/yelp/train.csv
  # eval-file: ~/data/yelp/test.csv
  text-columns: text
  label-column: label

fixed:
  # The model's shape, so that sizing it needs no download. Remove these five for another `model`.
  num-layers: 12
  hidden-size: 768
  num-attention-heads: 12
  vocab-size: 28996
  max-position-embeddings: 512

  num-labels: 5
  bf16: true
  seq-length: 128
  micro-batch-size: 8
  global-batch-size: 256  # the same work on every number of cores

search:
  neuron-cores: [1, 2, 8, 32]

trials: 4
trial-timeout: 1h  # with room for a cold compilation
executor: {kind: local}
