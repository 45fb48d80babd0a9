"""Scripts that look for their checkpoint in their own folder."""

import pytest

import tunery as tn

# It resumes from the last `ck-*` that it finds. The `sleep` gives each a time of its own.
LATEST = """
    folder=$1/run; end=$2; mkdir -p $folder; step=0
    for found in $folder/ck-*; do [ -e $found ] && step=$(cat $found/step); done
    echo "$step${3:+ $3}:" $(ls $folder) >> runs
    while [ $step -lt $end ]; do
        step=$((step + 1)); echo "epoch $step: loss=$step"
        mkdir $folder/ck-$step; echo $step > $folder/ck-$step/step
        sleep 0.02
        [ $step = 2 ] && [ -e mishap ] && { mv mishap happened; . ./happened; }
    done
    true
"""


def run(on_resume, end="{trial.max_steps}", space=None, **options):
    text = f"sh t.sh {{trial.dir}} {end}"
    command = tn.Command(text, checkpoints="r*/ck-*", on_resume=on_resume)
    defaults = {"minimize": "loss", "max_steps": 3, "workers": 1, "quiet": True, "path": "out"}
    return tn.run(command, space or {"x": 1}, **defaults | options)


def losses(trial):
    return [(entry["step"], entry["metrics"]["loss"]) for entry in trial.history]


@pytest.mark.parametrize(
    ("on_resume", "mishap", "second_run"),
    [
        ([], "mkdir $folder/ck-3", "2: ck-1 ck-2"),
        # A child that outlives the script gives the half-written one time to look complete.
        ("--resume", "mkdir $folder/ck-3; (sleep 9 &)", "2 --resume: ck-1 ck-2"),
    ],
)
def test_a_half_written_checkpoint_is_not_found(project, on_resume, mishap, second_run):
    project.write("t.sh", LATEST)
    project.write("mishap", f"{mishap}; kill -KILL $$")
    assert losses(run(on_resume).best) == [(1, 1), (2, 2), (3, 3)]
    assert project.lines("runs") == ["0:", second_run]


def test_a_trial_that_starts_over_finds_an_empty_folder(project):
    project.write("t.sh", LATEST)
    project.write("mishap", "touch $folder/notes; exit 1")
    with pytest.raises(tn.TuneryError):
        run("--resume")
    assert losses(run("--resume", retry_failed=True).best)[-1] == (3, 3)
    assert project.lines("runs") == ["0:", "0:"]
    assert [path.name for path in (project / "out/trials/1/earlier-work/run").iterdir()] == [
        "notes"
    ]


def test_a_child_finds_its_parents_checkpoint(project):
    pbt = {"name": "pbt", "perturbation_interval": 1, "hyperparam_mutations": ["x"]}
    project.write("t.sh", LATEST.replace("loss=$step", "loss=$PARAM_X"))
    options = {"trials": 2, "seed": 0, "scheduler": pbt}
    sweep = run("--resume", "{trial.until}", {"x": tn.Float(0, 1)}, **options)
    assert any(trial.parent and trial.status == "completed" for trial in sweep.trials)
    assert [line for line in project.lines("runs") if line.startswith("0")] == ["0:", "0:"]


def test_replicas_prepare_their_folder_once(project):
    first = '[ "$RANK" = 0 ] || { ls $1/run >> seen-$RANK; exit 0; }'
    project.write("t.sh", f"{first}\n{LATEST}")
    project.write("mishap", "mkdir $folder/ck-3; kill -KILL $$")
    assert losses(run([], resources={"replicas": 2, "cpus": 0.1}).best)[-1] == (3, 3)
    assert project.lines("runs") == ["0:", "2: ck-1 ck-2"]


def test_it_is_part_of_the_code_and_its_secrets_are_not_recorded(project):
    project.write("t.sh", LATEST)
    run("--token s3cret-value")
    assert b"s3cret" not in (project / "out/sweep.db").read_bytes()
    run("--token renewed-s3cret")
    with pytest.raises(tn.TuneryError, match="changed"):
        run("--other", trials=2)
