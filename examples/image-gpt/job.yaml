# A GPT over Fashion-MNIST's pixels, at 32 levels of grey. stages.py writes the two files.
name: image-gpt
workers: 4
model: {plugin: gpt2, layers: 8, heads: 8, width: 512, context: 784, vocab: 32, recompute: true}
data:
  train: {tokens: train.pixels, dtype: uint8}
  val: {tokens: t10k.pixels, dtype: uint8}
optimizer: {name: adamw, lr: 3e-4}
schedule: {name: cosine, warmup_steps: 200}
trainer: {max_epochs: 1, batch_size: 32, micro_batch_size: 1, clip_grad_norm: 1}
callbacks:
  - {plugin: epoch_stats}
