# Hydra names its output folder by the second, so trials that start together would share one.
command: python3 train.py {args} epochs={trial.max_steps} "hydra.run.dir='{trial.dir}'"
args: hydra
space:
  lr: {float: [1e-4, 0.5], log: true}
  optimizer: [plain, momentum]   # a config group
  model:
    degree: {int: [1, 9]}
minimize: val_loss
trials: 20
max_steps: 27
