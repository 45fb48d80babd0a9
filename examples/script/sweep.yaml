command: python3 train.py {args} --epochs {trial.max_steps}
args: flags
space:
  lr: {float: [1e-3, 0.5], log: true}
  degree: {int: [1, 9]}
  decay: [true, false]
minimize: val_loss
trials: 40
max_steps: 27
