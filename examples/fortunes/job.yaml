# A GPT whose tokens are bytes, on Debian's `fortunes` package.
#   troupe run job.yaml --out runs/fortunes
#   troupe predict job.yaml --weights runs/fortunes --prompt "The computer " --temperature 0.7
name: fortunes
workers: 2
model: {plugin: gpt2, layers: 4, heads: 4, width: 128, context: 128, vocab: 256}
data:
  train:
    - {text: /usr/share/games/fortunes/computers}
    - {text: /usr/share/games/fortunes/cookie}
    - {text: /usr/share/games/fortunes/definitions}
    - {text: /usr/share/games/fortunes/science}
    - {text: /usr/share/games/fortunes/work}
  val: {text: /usr/share/games/fortunes/wisdom}
optimizer: {name: adamw, lr: 3e-3, no_decay: ["*.bias", "*.ln_*"]}
schedule: {name: cosine, warmup_steps: 100}
trainer: {max_epochs: 4, batch_size: 16, clip_grad_norm: 1}
