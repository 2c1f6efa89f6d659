# Fashion-MNIST (Zalando Research, MIT licence), where Debian's dataset-fashion-mnist puts it.
name: fashion
workers: 2
model: {plugin: mlp, sizes: [784, 512, 512, 10]}
data:
  train:
    x: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
    y: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
  val:
    x: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
    y: /usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz
  normalize: {mean: 0, std: 255}
optimizer: {name: adamw, lr: 1e-3}
trainer: {max_epochs: 3, batch_size: 128, log_every: 100}
callbacks:
  - {plugin: epoch_stats}
