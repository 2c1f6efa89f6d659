name: "@NAME@"
workers: 2
model: {plugin: mlp, sizes: [4, 32, 3]}
data:
  train: {x: x.npy, y: y.npy}
optimizer: {name: adamw, lr: 0.01}
trainer: {max_epochs: 10, batch_size: 32, log_every: 16}
callbacks:
  - {plugin: "./lib@NAME@.so", target: 0.1}
