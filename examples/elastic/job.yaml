# Survives the loss of any worker, and ends with the same bytes. `./dev demo elastic` shows it.
name: elastic
workers: {min: 2, max: 3}
device: cpu
model: {plugin: mlp, sizes: [784, 256, 256, 10]}
data:
  train:
    x: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
    y: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
  val:
    x: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
    y: /usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz
  normalize: {mean: 0, std: 255}
optimizer: {name: adamw, lr: 1e-3}
trainer: {max_epochs: 5, batch_size: 192, micro_batch_size: 32, exact: true, log_every: 200}
