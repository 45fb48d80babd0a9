function: train.py:train
space:
  epochs: [3, 100]
search: grid
minimize: val_loss
scheduler: fifo
max_steps: epochs
workers: 2
resources:
  replicas: [1, 2]  # Each starts with one. When the short trial ends, the long one grows.
