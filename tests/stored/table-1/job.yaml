device: cpu
model: {plugin: mlp, sizes: [2, 3]}
data:
  train: {csv: table.csv, label: kind}
optimizer: {name: sgd, lr: 0.5}
trainer: {max_epochs: 20, batch_size: 8}
