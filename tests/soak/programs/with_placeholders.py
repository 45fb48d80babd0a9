"""A script that prints its metrics. Arguments: trial, x, child, last step, save to, load from."""

import os
import sys

import model

trial, x, child, until, folder, *checkpoint = sys.argv[1:]
with model.begin(int(trial), child):
    past = model.load(*checkpoint) if checkpoint else []
    model.log_event("loaded", trial=int(trial), step=len(past))
    while len(past) < int(until):
        metrics = model.train_step(past, float(x))
        print(*(f"{name}={value}" for name, value in metrics.items()))
    if folder.endswith("checkpoint-"):
        folder += until
        if not os.path.exists(folder):
            os.mkdir(folder)
    model.save(folder, past)
