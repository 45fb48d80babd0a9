"""The less common calls of scripts that use a tracking library."""

import pickle

import pytest

import tunery as tn


def trial_of(project, script, library, **options):
    project.write("fit.py", script)
    target = tn.Command("python fit.py", capture=library, **options)
    (trial,) = tn.run(target, {"x": 2}, minimize="loss", quiet=True).trials
    return trial


def test_a_lone_process_logs_a_number_as_text(project):
    script = "import mlflow\nmlflow.log_metric('loss', '0.50')"
    assert trial_of(project, script, "mlflow", env={"RANK": "-1"}).score == 0.5


def test_a_script_that_only_prints_is_told_what_is_read(project):
    with pytest.raises(tn.TuneryError, match=r"`wandb\.log`, or name it in `metrics`"):
        trial_of(project, "import wandb\nwandb.init()\nprint('loss=1')", "wandb")


def test_wandbs_config_restoring_and_second_runs(project):
    script = """
        import copy, pickle, wandb
        first = wandb.init(name="a")
        assert vars(wandb.config)["_items"] == {"x": 2}
        assert copy.deepcopy(wandb.config).as_dict() == copy.copy(wandb.config).as_dict()
        open("config.pickle", "wb").write(pickle.dumps(wandb.config))
        assert wandb.restore("m.pt") is None and first.restore("m.pt") is None
        for fetch in (wandb.use_model, first.use_model, first.use_artifact().get_path().download):
            try:
                fetch("m")
            except RuntimeError:
                continue
            raise SystemExit(1)
        second = wandb.init(reinit=True, name="b")
        first.finish()
        assert (first.name, wandb.run.name) == ("a", "b")
        second.log({"loss": 1})
        """
    assert trial_of(project, script, "wandb").score == 1
    config = pickle.loads((project / "config.pickle").read_bytes())
    assert config.x == config["x"] == 2
