# Tells three plane figures apart by noisy measurements, which were generated.
#   troupe run job.yaml --out runs/shapes
#   troupe predict job.yaml --weights runs/shapes --input new.csv
name: shapes
model: {plugin: mlp, sizes: [3, 32, 3]}
data:
  train: {csv: shapes.csv, label: shape}
optimizer: {name: adamw, lr: 0.02}
trainer: {max_epochs: 100, batch_size: 30, log_every: 100}
