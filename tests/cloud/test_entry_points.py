"""Scripts, notebooks and sweep files, and the files that go with them."""

import json
import sys
from types import ModuleType, SimpleNamespace

import pytest

from tunery.cloud._entry import as_script
from tunery.model.launched_job import launched_job_in

SWEEP = "function: train.py:train\nspace: {x: [1, 2]}\nminimize: loss\n"


def notebook(*sources):
    cells = [{"cell_type": "code", "source": text.splitlines(True)} for text in sources]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# Notes"}, *cells]})


def built_files(cloud, project):
    cloud.builds[-1][0].write(folder := project / ".built")
    return {file.name: file for file in folder.rglob("*") if file.is_file()}


def test_the_context_is_the_entry_points_folder(cloud, launch, project, capsys):
    for name in ("main.py", "lib/model.py", "data/big.bin", ".env", "id_rsa", ".git/HEAD"):
        project.write(f"job/{name}", "")
    project.write("job/.gitignore", "data/\nmain.py\n.gitignore")
    launch(entry_point="job/main.py")
    assert sorted(cloud.builds[0][0].files) == ["lib/model.py", "main.py"]
    assert cloud.jobs[0].argv[-1] == "main.py"
    assert f"2 files (0 bytes) from {project / 'job'}: lib/, main.py." in capsys.readouterr().err


def test_a_huge_context_gets_a_warning(launch, project):
    with project.write("data/set.bin", "").open("wb") as file:
        file.truncate(300_000_000)
    with pytest.warns(UserWarning, match=r"The largest are data/ \(300 MB\)"):
        launch(dry_run=True)


def test_the_parent_image_suits_what_the_users_modules_import(launch, project):
    def dockerfile():
        return launch(dry_run=True)["dockerfile"]

    assert "tensorflow" not in dockerfile()
    project.write("train.py", "from nets import small")
    project.write("nets/small.py", "import tensorflow as tf")
    assert "tensorflow" in dockerfile()


def test_a_sweep_file_is_checked_with_its_flags(cloud, launch, project):
    project.write("sweeps/mlp.yaml", SWEEP)
    flags = ["--trials", "1", "--path=runs/other"]
    result = launch(2, entry_point="sweeps/mlp.yaml", entry_point_args=flags)
    assert result["sweep_url"] == "memory://bucket/runs/other"
    assert cloud.jobs[0].argv[-4:] == ["mlp.yaml", *flags]

    project.write("bad.yaml", f"{SWEEP}trails: 3")
    with pytest.raises(ValueError, match=r"^bad.yaml:4: .* Did you mean 'trials'"):
        launch(entry_point="bad.yaml")
    assert len(cloud.builds) == 1


def test_a_notebook_runs_as_it_would_in_jupyter(project):
    cells = [
        "%matplotlib inline\nname = 'two words'\n%env GREETING=hello",
        "from __future__ import annotations",
        "%%writefile helper.py\nVALUE = 7",
        "%%time\nimport helper\nprint(helper.VALUE\n  % 4, 1\n!= 2)\ntext = '''\n!kept\n'''",
        "for n in (1, 2):\n    !echo {n * 2} $name \\\n $GREETING | tr a-z A-Z\n    %load_ext x",
        "found = !echo a b | awk '{print $2}'\n!exit 3\n%time display(found, text)",
        "%mkdir sub\n%cd sub",
        "%%bash\nbasename $PWD",
    ]
    project.write("as_script.py", as_script(notebook(*cells).encode(), "a.ipynb"))
    done = project.python("as_script.py")
    assert done.stdout == "3 True\n2 TWO WORDS HELLO\n4 TWO WORDS HELLO\n['b'] \n!kept\n\nsub\n"
    assert done.stderr == "warning: !exit 3 ended with status 3.\n"


def test_pip_is_that_of_the_jobs_python(project):
    project.write("pip.py", "import sys; print(sys.argv[1:])")
    code = as_script(notebook("%pip install -q 'left-pad>=1'").encode(), "a.ipynb")
    done = project.python(project.write("as_script.py", code))
    assert done.stdout == "['install', '-q', 'left-pad>=1']\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (notebook("x = 1", "%run other.py"), "a.ipynb, code cell 2: %run runs only in IPython"),
        (notebook("%%sql\nselect 1"), "code cell 1: %%sql runs only in IPython"),
        (notebook("", "!ls\nx = (\n"), r"code cell 2, line 2: '\(' was never closed"),
        (notebook(" "), "has no Python code"),
        ('{"cells": 3}', "can't be read as a notebook"),
        ("<html>", "can't be read as a notebook"),
    ],
)
def test_a_notebook_that_could_not_run_is_refused(cloud, launch, project, content, message):
    with pytest.raises(ValueError, match=message):
        launch(entry_point=project.write("a.ipynb", content))
    assert not cloud.calls


def test_a_notebook_is_converted_only_in_the_image(cloud, launch, project):
    project.write("a.ipynb", notebook("import tunery as tn", "tn.run(f, {}, path='named')"))
    launch(2, entry_point="a.ipynb")
    assert cloud.jobs[0].argv[-1] == "a.ipynb.py"
    assert launched_job_in(cloud.jobs[0].env).announced == "named"
    assert not (project / "a.ipynb.py").exists()
    assert "path='named'" in built_files(cloud, project)["a.ipynb.py"].read_text()


def test_a_notebooks_script_replaces_no_file_of_the_users(launch, project):
    project.write("a.ipynb", notebook("x = 1"))
    mine = project.write("a.ipynb.py", "mine = 1")
    with pytest.raises(ValueError, match="a file of yours is in its way"):
        launch(entry_point="a.ipynb", target="local")
    assert mine.read_text() == "mine = 1"


@pytest.fixture
def kernel(monkeypatch):
    """Fake the shell of a notebook that is running the cell `launch()`."""
    history = SimpleNamespace(input_hist_raw=["", "launch()"])
    shell = SimpleNamespace(user_ns={}, history_manager=history)
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    for name in ("JPY_SESSION_NAME", "KAGGLE_CONTAINER_NAME"):
        monkeypatch.delenv(name, raising=False)
    return shell


def test_a_jupyter_notebook_launches_itself_once_it_is_saved(cloud, launch, project, kernel):
    with pytest.raises(ValueError, match="entry_point: this notebook's file can't be found"):
        launch(entry_point=None)
    kernel.user_ns["__session__"] = "work/mine.ipynb"
    project.write("mine.ipynb", notebook("x = 1"))
    with pytest.raises(ValueError, match="Save the notebook"):
        launch(entry_point=None)
    project.write("mine.ipynb", notebook("x = 1", "launch()"))
    assert launch(entry_point=None)["job_ids"] == ["id1"]
    assert cloud.jobs[0].argv[-2:] == ["--", "mine.ipynb.py"]


@pytest.mark.parametrize("host", ["colab", "kaggle"])
def test_a_hosted_notebook_launches_itself(cloud, launch, project, kernel, monkeypatch, host):
    content = notebook("hosted = 1")
    if host == "colab":
        reply = {"get_ipynb": {"ipynb": json.loads(content)}}
        message = SimpleNamespace(blocking_request=lambda kind, **_: reply[kind])
        monkeypatch.setitem(sys.modules, "google", ModuleType("google"))
        monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(_message=message))
    else:
        client = SimpleNamespace(get_exportable_ipynb=lambda: {"source": content})
        session = SimpleNamespace(UserSessionClient=lambda: client)
        monkeypatch.setitem(sys.modules, "kaggle_session", session)
        monkeypatch.setenv("KAGGLE_CONTAINER_NAME", "kaggle_1")
    project.write("drive/MyDrive/diary.txt", "")
    launch(entry_point=None)
    assert sorted(cloud.builds[0][0].files) == ["notebook.ipynb.py", "train.py"]
    assert "hosted = 1" in built_files(cloud, project)["notebook.ipynb.py"].read_text()


def test_code_in_no_file_must_name_one(launch, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    with pytest.raises(ValueError, match=r"in no script or notebook\. Name the file to launch"):
        launch(entry_point=None)
