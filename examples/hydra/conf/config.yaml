defaults:
  - optimizer: plain
  - _self_

model:
  degree: 3
lr: 0.01
epochs: 10
seed: 0
