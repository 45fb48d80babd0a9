"""Which of the user's files are sent to other machines, and how folders are sent in chunks."""

import os
import subprocess

import pytest

from tunery.executors.remote.file_transfer import FolderReceiver, batches_of
from tunery.storage.project import Project
from tunery.transport.agent_messages import Chunk


def sent_files(project, *names, root="."):
    """Create empty files with these names. Return the files under `root` that would be sent."""
    for name in names:
        project.write(name, "")
    files = (file.relative_to(project / root) for file in Project(project / root).files())
    return {file.as_posix() for file in files if not file.name.endswith("ignore")}


def git(*arguments):
    subprocess.run(["git", *arguments], check=True, capture_output=True)


@pytest.fixture(params=["git", "no git"])
def repository(request, project, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project / "settings"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(project / "settings/gitconfig"))
    git("init")
    if request.param == "no git":
        monkeypatch.setenv("PATH", "")
    return project


def test_keys_environments_and_sweeps_are_not_sent(project):
    kept = {"train.py", "data/a.csv", "keys.py"}
    left = [".env", "conf/.env.local", "tls/server.key", ".git/HEAD", "gcp-credentials.json"]
    left += ["env/pyvenv.cfg", "env/lib/x.py", "runs/a/sweep.db", "runs/a/trials/1/log.txt"]
    (project / "loop").symlink_to(project.folder)
    assert sent_files(project, *kept, *left) == kept


def test_gitignore_files_are_obeyed_at_each_level(project):
    project.write(".gitignore", "*.log\nbig/\n!\n")
    project.write("src/.gitignore", "!keep.log\n")
    files = sent_files(project, "a.log", "big/x", "src/keep.log", "src/b.log", "src/big")
    assert files == {"src/keep.log", "src/big"}


def test_a_key_is_recognized_by_its_contents(project):
    project.write("my-project-1a2b.json", '{"private_key": "-----BEGIN PRIVATE KEY-----"}')
    assert sent_files(project, "data.json", "prod.env") == {"data.json"}


def test_dockerignore_adds_to_gitignore_and_starts_at_the_root(project):
    project.write(".gitignore", "b.py")
    project.write(".dockerignore", "# why\n.*ignore\n*.log\n./data\n!data/small.csv\n**/*.tmp")
    files = sent_files(
        project, "a.py", "a.log", "in/a.log", "in/a.tmp", "data/big", "data/small.csv"
    )
    assert files == sent_files(project, "b.py") == {"a.py", "in/a.log", "data/small.csv"}


def test_files_that_git_ignores_are_not_sent(repository):
    repository.write(".gitignore", "private/\n/exp/top.txt\n*.csv\ndata/")
    repository.write(".git/info/exclude", "mine.txt")
    repository.write("settings/git/ignore", "*.swp")
    repository.write("exp/in/.gitignore", "!small.csv")
    repository.write("exp/private/.gitignore", "!*")
    repository.write("exp/.tuneryignore", "*.md")
    repository.write("exp/.dockerignore", "!mine.txt")
    for link, place in {
        "linked.txt": "../private/a",
        "data": "../public",
        "in/all": "../../public",
    }.items():
        (repository / "exp" / link).symlink_to(place)
    names = ["a.py", "a.md", "a.csv", "a.swp", "mine.txt", "top.txt", "private/a", "in/small.csv"]
    files = sent_files(
        repository, "private/a", "public/b", *(f"exp/{n}" for n in names), root="exp"
    )
    assert files == {"a.py", "in/small.csv", "in/all/b"}


@pytest.mark.parametrize("repository", ["git"], indirect=True)
def test_git_decides_on_tracked_files_inner_repositories_and_its_settings(repository):
    repository.write("settings/gitconfig", f"[core]\nexcludesFile = {repository / 'settings/own'}")
    repository.write("settings/own", "settings/\n*.csv\nvendor/")
    repository.write("tracked é.csv", "")
    git("add", "--force", "tracked é.csv")
    for inner in ("lib", "vendor/lib"):
        git("init", inner)
        repository.write(f"{inner}/.git/info/exclude", "local.py")
    files = sent_files(repository, "other.csv", "lib/a.py", "lib/local.py", "vendor/lib/a.py")
    assert files == {"tracked é.csv", "lib/a.py"}


def test_tuneryignore_lets_ignored_files_through_and_credentials_only_by_name(repository):
    repository.write(".gitignore", "data/\nout/\n*.npy\nconf/")
    lines = ["!data/small/", "!*.npy", "!conf/", "!*.json", "!.npmrc", "!.aws/config", "!ca/*.pem"]
    repository.write(".tuneryignore", "\n".join(lines))
    through = {"data/small/a", "arrays/a.npy", "conf/a.yaml", ".npmrc", ".aws/config", "ca/a.pem"}
    held = ["data/large/a", "out/a", "conf/.env", "kaggle.json", ".aws/credentials", "b.pem"]
    held += [".pgpass", ".docker/config.json", ".streamlit/secrets.toml", ".aws/cache/a.json"]
    assert sent_files(repository, *through, *held) == through


def test_a_launch_names_what_it_withholds_and_explains_a_failure(project):
    project.write(".gitignore", "data/\nlocal.py\ntune.py")
    sent_files(project, "tune.py", "data/a.csv", "local.py", ".pgpass")
    done = project.tunery("launch", "tune.py", "--target", "ray", "--dry-run")
    assert "Files:\n  .gitignore\n  tune.py\n\n" in done.stdout
    assert ": .pgpass, data/, local.py. To send one, add a line such as `!" in done.stderr

    list((listed := Project(project.folder)).files())
    assert "`!data/`" in listed.withheld.hint("No such file or directory: 'data/a.csv'")
    assert "`!local.py`" in listed.withheld.hint("ModuleNotFoundError: No module named 'local'")
    assert listed.withheld.hint("    data = local + 1\nTypeError: no") is None


def test_a_folder_arrives_as_it_was_in_batches_of_bounded_size(project):
    (project / "from/empty").mkdir(parents=True)
    project.write("from/in/nothing", "")
    project.write("from/run.sh", "true").chmod(0o755)
    (project / "from/large").write_bytes(data := os.urandom(13_000_000))
    assembly, batches = FolderReceiver(project / "to"), list(batches_of(project / "from"))
    for pieces, _ in batches:
        assert sum(len(piece.data) for piece in pieces) <= 8_000_000
        assembly.add(pieces)
    assert [is_last for _, is_last in batches] == [False] * (len(batches) - 1) + [True]
    assert not (project / "to").exists()
    assembly.keep()
    assert (project / "to/large").read_bytes() == data
    assert (project / "to/empty").is_dir()
    assert (project / "to/in/nothing").read_text() == ""
    assert os.access(project / "to/run.sh", os.X_OK)


@pytest.mark.parametrize("name", ["../escaped", "in/../../escaped"])
def test_a_chunk_cannot_leave_its_folder(project, name):
    with pytest.raises(OSError, match="outside its folder"):
        FolderReceiver(project / "to").add([Chunk(name)])
