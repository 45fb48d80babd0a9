"""A character-level language model on Python's reference manual. The loss is cross-entropy.

The text comes with Python, so the table differs a little between its releases.
"""

import re
import string
from functools import cache
from pydoc_data.topics import topics

import torch
from tables.training import Examples, Run, evaluate, scheduled, update
from torch import nn
from workloads.functions import Axis, Config

AXES = {
    "lr": Axis(1e-3, 0.1, log=True),
    "warmup": Axis(0, 0.4),
    "weight_decay": Axis(1e-3, 1, log=True),
    "dropout": Axis(0, 0.5),
    "batch_size": Axis(64, 512, log=True, integer=True),
    "schedule": Axis(choices=("constant", "linear", "cosine")),
}
RUNS, STEPS, CHARACTERS_A_STEP = 280, 25, 2048
ALPHABET, CONTEXT, EMBEDDING, WIDTH = string.ascii_lowercase + " .,", 6, 12, 128


@cache
def split_text() -> list[Examples]:
    """Return the training, validation and test sets, which share no paragraph."""
    text = "\n\n".join(topics[name] for name in sorted(topics)).lower()
    plain = (" ".join(re.findall("[a-z.,]+", each)) for each in text.split("\n\n"))
    paragraphs = sorted({each for each in plain if len(each) > 80})
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(paragraphs), generator=generator).tolist()
    sets = []
    for part, size in enumerate([3000, 2000, 20_000]):
        joined = " ".join(paragraphs[index] for index in order[part::3])
        # The training text is one stretch, and the others are drawn from all of theirs.
        windows = torch.tensor(list(map(ALPHABET.index, joined))).unfold(0, CONTEXT + 1, 1)
        if part:
            windows = windows[torch.randperm(len(windows), generator=generator)]
        sets.append(Examples(windows[:size, :-1].contiguous(), windows[:size, -1].contiguous()))
    return sets


def train(config: Config, seed: int) -> Run:
    training, validation, test = split_text()
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(len(ALPHABET), EMBEDDING),
        nn.Flatten(),
        nn.Linear(CONTEXT * EMBEDDING, WIDTH),
        nn.LayerNorm(WIDTH),
        nn.ReLU(),
        nn.Dropout(config["dropout"]),
        nn.Linear(WIDTH, len(ALPHABET)),
    )
    decay, size = config["weight_decay"], config["batch_size"]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True)
    updates, valid = round(CHARACTERS_A_STEP / size), []
    for number in range(1, STEPS * updates + 1):
        share = scheduled((number - 0.5) / (STEPS * updates), config["warmup"], config["schedule"])
        batch = torch.randint(len(training.labels), (size,))
        loss = nn.functional.cross_entropy(model(training.inputs[batch]), training.labels[batch])
        update(optimizer, loss, config["lr"] * share)
        if number % updates == 0:
            valid.append(evaluate(model, validation))
    return Run(valid, [updates * (size + 128) / CHARACTERS_A_STEP] * STEPS, evaluate(model, test))
