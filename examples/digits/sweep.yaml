function: train.py:train
space:
  lr: {float: [1e-4, 1e-1], log: true}
  width: [32, 64, 128]
  layers: {int: [1, 2]}
  optimizer: [adam, sgd]
  momentum: {float: [0.5, 0.99], when: {optimizer: sgd}}
  weight_decay: {float: [1e-6, 1e-1], log: true}
maximize: accuracy
trials: 100
max_steps: 27
