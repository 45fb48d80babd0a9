function: train.py:train
space:
  lr: {float: [1e-3, 1], log: true}
  dropout: {float: [0.05, 0.5]}
minimize: val_loss
trials: 8  # The population. Every 3 epochs, its worst members give way to children of the best.
max_steps: 18
scheduler:
  name: pbt
  hyperparam_mutations: [lr, dropout]
  perturbation_interval: 3
