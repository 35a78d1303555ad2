# BERT-Base fine-tuned on GLUE's MRPC, on two nodes with one V100 each.
version: 1
name: bert-mrpc
objective: eval_accuracy
workload: finetune
budget: {instance: p3.2xlarge, nodes: 2}

options:
  model: google-bert/bert-base-uncased
  task: mrpc
  epochs: 4
  # The examples are synthetic until this names the folder with train.tsv and dev.tsv.
  # data: ~/glue_data/MRPC

fixed:
  # The model's shape, so that sizing it needs no download. Remove these five for another `model`.
  num-layers: 12
  hidden-size: 768
  num-attention-heads: 12
  vocab-size: 30522
  max-position-embeddings: 512

  fp16: true
  seq-length: 128
  micro-batch-size: 32
  global-batch-size: 64  # 32 on each of 2 GPUs
  lr: 2e-5

# To tune the rate and the batch, remove `lr` and both batch sizes above, and add:
# search:
#   lr: {min: 1e-5, max: 1e-4, log: true}
#   global-batch-size: [16, 32, 64]

executor: {kind: local}  # two nodes need slurm, sagemaker or azureml
