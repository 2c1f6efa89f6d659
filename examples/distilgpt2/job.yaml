# Fine-tunes distilgpt2. transformers' from_pretrained opens the results folder.
#   python prepare.py TEXT_FILE
#   troupe run job.yaml --out runs/tuned
name: distilgpt2
workers: 2
model: {plugin: gpt2, layers: 6, context: 256, weights: pretrained}
data:
  train: {tokens: train.npy}
  val: {tokens: val.npy}
optimizer: {name: adamw, lr: 5e-5, no_decay: ["*.bias", "*.ln_*"]}
schedule: {name: linear, warmup_steps: 2}
trainer: {max_epochs: 1, batch_size: 4, micro_batch_size: 1, clip_grad_norm: 1, zero_stage: 2}
