"""A target that makes in-trial calls, as a function or as a command."""

import model

import tunery as tn


def with_state(config):
    with model.begin(tn.trial().id, config["child"]):
        past = tn.restore() or []
        model.log_event("loaded", trial=tn.trial().id, step=len(past))
        for _ in tn.steps():
            tn.report(model.train_step(past, config["x"]), state=past)


def with_save(config):
    with model.begin(tn.trial().id, config["child"]):
        checkpoint = tn.trial().checkpoint
        past = model.load(checkpoint) if checkpoint else []
        model.log_event("loaded", trial=tn.trial().id, step=len(past))
        for step in tn.steps():
            print("training step", step)
            tn.report(model.train_step(past, config["x"]), save=lambda to: model.save(to, past))


if __name__ == "__main__":
    with_state(tn.config())
