"""What goes into an image, as far as that shows without building one."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import tunery
from tunery.images.context import (
    WHEEL,
    BuildContext,
    ImageRecipe,
    Requirements,
    extras_for,
    full_wheel,
    metadata_wheel,
)
from tunery.model.errors import InputError

PLAIN = f"docker.io/library/python:3.{sys.version_info.minor}-slim"


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("KAGGLE_DOCKER_IMAGE", "DOCKER_DEFAULT_PLATFORM"):
        monkeypatch.delenv(name, raising=False)


def context(**recipe):
    return BuildContext(ImageRecipe(**recipe))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / next(iter(files))


def test_the_digest_depends_on_content_alone(tmp_path, monkeypatch):
    def digest(folder="here", name="a.py", code="1", needs="six", mode=0o644, **more):
        script = write(tmp_path / folder, {name: code, "r.txt": "-r more.txt", "more.txt": needs})
        script.chmod(mode)
        os.utime(script, (len(folder), len(folder)))
        return context(files={name: script}, requirements=script.with_name("r.txt"), **more).digest

    first = digest()
    assert digest("elsewhere", mode=0o600) == first
    changes = [{"name": "b.py"}, {"code": "2"}, {"needs": "ten"}, {"mode": 0o755}]
    changes += [{"extras": ["s3"]}, {"parent": "other"}, {"entrypoint": ["x"]}]
    others = [digest(**change) for change in changes]
    monkeypatch.setenv("DOCKER_DEFAULT_PLATFORM", "linux/arm64")
    assert len({first, *others, digest()}) == len(changes) + 2


def test_tunery_installed_from_its_wheel_makes_the_same_image(tmp_path):
    zipfile.ZipFile(io.BytesIO(full_wheel())).extractall(tmp_path)
    code = "import tunery.images.context as i\n"
    code += "print(i.__file__, i.BuildContext(i.ImageRecipe()).digest)"

    def digest():
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        file, digest = subprocess.check_output([sys.executable, "-c", code], env=env).split()
        assert Path(file.decode()).is_relative_to(tmp_path)
        return digest.decode()

    assert digest() == context().digest
    (tmp_path / "tunery/batchai.py").write_text("")
    assert digest() != context().digest


def test_the_wheel_that_brings_the_dependencies_has_no_code():
    hollow, whole = (zipfile.ZipFile(io.BytesIO(wheel())) for wheel in (metadata_wheel, full_wheel))
    info = f"tunery-{tunery.__version__}.dist-info"
    assert all(name.startswith(info) for name in hollow.namelist())
    assert b"s3fs" in hollow.read(f"{info}/METADATA") == whole.read(f"{info}/METADATA")
    assert {"tunery/py.typed", f"{info}/entry_points.txt"} <= set(whole.namelist())
    assert not any("__pycache__" in name for name in whole.namelist())


def test_names_and_arguments_stay_text(tmp_path):
    name, argv = 'a "b" $HOME\nRUN x/*.py', ["python", '"]\nRUN x', "$HOME", "é\\"]
    made = context(files={name: b"abc", "Dockerfile": b"mine"}, entrypoint=argv)
    made.write(tmp_path)
    assert made.files == ["Dockerfile", name]
    assert (tmp_path / "project/app" / name).read_bytes() == b"abc"
    *_, entrypoint, label = lines = (tmp_path / "Dockerfile").read_text().splitlines()
    assert json.loads(entrypoint.removeprefix("ENTRYPOINT ")) == argv
    assert label == f"LABEL tunery.context={made.digest}"
    assert [line.split()[1] for line in lines if line.startswith("COPY")] == [
        *("libraries/", "tunery/", "project/")
    ]
    assert all(line.startswith("RUN [") for line in lines if line.startswith("RUN"))


def test_a_file_that_changes_gets_into_no_image_with_the_old_digest(tmp_path):
    made = context(files={"a.py": write(tmp_path, {"a.py": "1"})})
    write(tmp_path, {"a.py": "2"})
    with pytest.raises(InputError, match=r"a\.py changed while"):
        made.write(tmp_path / "out")


@pytest.mark.parametrize(
    ("installed", "recipe", "parent", "packages"),
    [
        (None, {}, PLAIN, []),
        ("tensorflow_cpu-2.17.1", {}, PLAIN, ["tensorflow==2.17.1"]),
        ("tensorflow-2.17.1", {"has_gpu": True}, PLAIN, ["tensorflow[and-cuda]==2.17.1"]),
        ("tensorflow-2.19.0.dev1", {}, PLAIN, ["tensorflow"]),
        ("torch-2.13.0", {"has_tpu": True}, PLAIN, ["torch==2.9.0", "torch_xla[tpu]==2.9.0"]),
        ("tensorflow-2.17.1", {"has_tpu": True}, PLAIN, ["tensorflow-tpu"]),
        ("torch-2.8.0+cpu", {"has_gpu": True}, PLAIN, ["torch==2.8.0"]),
        ("torch-2.8.0", {"has_tpu": True}, PLAIN, ["torch==2.8.0", "torch_xla[tpu]==2.8.0"]),
        ("jax-0.6.2", {"has_gpu": True}, PLAIN, ["jax[cuda12]==0.6.2"]),
        ("torch-2.8.0", {"parent": "me/mine:3"}, "docker.io/me/mine:3", []),
    ],
)
def test_the_parent_suits_what_is_installed(
    tmp_path, monkeypatch, installed, recipe, parent, packages
):
    if installed:
        name, version = installed.split("-")
        write(tmp_path, {f"{installed}.dist-info/METADATA": f"Name: {name}\nVersion: {version}"})
        monkeypatch.syspath_prepend(tmp_path)
        recipe = recipe | {"framework": name.removesuffix("_cpu")}
    lines = context(**recipe).dockerfile.splitlines()
    install = json.loads(next(line for line in lines if "/needs/" in line).removeprefix("RUN "))
    assert lines[0] == f"FROM {parent}"
    assert [word for word in install[4:] if word[0] not in "-/"] == packages
    assert ("/usr/local/nvidia/bin" in lines[3]) == ("has_gpu" in recipe)


def test_kaggle_names_the_parent_and_requirements_name_the_release(tmp_path, monkeypatch):
    pinned = write(tmp_path, {"r.txt": "Torch==2.1"})
    assert '"torch' not in context(framework="torch", requirements=pinned).dockerfile
    monkeypatch.setenv("KAGGLE_DOCKER_IMAGE", "gcr.io/kaggle-images/python:v1")
    assert context().dockerfile.startswith("FROM gcr.io/kaggle-images/python:v1\n")
    assert context(parent="quay.io/a/b").dockerfile.startswith("FROM quay.io/a/b\n")


def test_requirements_bring_along_what_they_name(tmp_path):
    lines = {
        "six==1.17  # pinned": "six==1.17",
        "-r ../common/base.txt": "-r /r/2/requirements.txt",
        "--constraint=limits.txt": "-c /r/4/requirements.txt",
        "-e ./my lib[fast]": "/r/5[fast]",
        "b @ file:b-1-py3-none-any.whl; os_name": "b @ file:///r/6/b-1-py3-none-any.whl ; os_name",
        "-f wheels": "--find-links file:///r/7",
        "-i https://index.invalid/simple": "-i https://index.invalid/simple",
        "c @ git+https://git.invalid/c@v1": "c @ git+https://git.invalid/c@v1",
        'd; sys_platform == "a/b"': 'd; sys_platform == "a/b"',
        "tunery[gcs, pandas]==0.0.1": None,
        "-e git+https://git.invalid/t@1#egg=tunery": None,
        f"./{WHEEL}": None,
        "-e ./checkout": None,
    }
    files = {"app/r.txt": "\n".join(lines), "common/base.txt": "a-1-py3-none-any.whl"}
    files |= {"app/limits.txt": "torch<3", "app/wheels/.gitignore": "*"}
    others = ["common/a-1-py3-none-any.whl", "app/b-1-py3-none-any.whl", "app/wheels/e.whl"]
    others += ["app/my lib/setup.py", "app/my lib/.env", "app/checkout/src/tunery/__init__.py"]
    taken = Requirements(write(tmp_path, files | dict.fromkeys(others, "")), "/r")
    assert taken.files["1/requirements.txt"].decode().splitlines() == [
        *filter(None, lines.values())
    ]
    assert taken.files["2/requirements.txt"] == b"/r/3/a-1-py3-none-any.whl\n"
    assert {name for name in taken.files if not name.endswith(".txt")} == {
        *("3/a-1-py3-none-any.whl", "5/setup.py", "6/b-1-py3-none-any.whl", "7/e.whl")
    }
    assert taken.extras == {"gcs", "pandas"}
    assert "torch" not in taken.names


def test_requirements_with_hashes_are_installed_apart(tmp_path):
    file = tmp_path / "r.txt"
    text = "six==1 \\\r\n --hash=sha256:1\r\ntunery[s3]==1 \\\r\n --hash=sha256:2"
    file.write_bytes(text.encode("utf-16"))
    assert Requirements(file, "/r").files == {"1/requirements.txt": b"six==1  --hash=sha256:1\n"}
    steps = context(requirements=file).dockerfile
    assert '"--no-deps", "-r", "/opt/tunery/requirements/1/requirements.txt"]' in steps
    assert f'{WHEEL}[s3]"]' in steps


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-r r.txt", "includes itself"),
        ("-r lost.txt", r"lost\.txt can't be read"),
        ("./lost", "lost, which is not there"),
        ("-i https://${TOKEN}@index.invalid", "uses an environment variable"),
        ("-i https://me:made-up@index.invalid", "has a password or a token in a URL"),
        ("a @ git+https://made-up-token@git.invalid/a", "has a password or a token in a URL"),
        ("tunery[gsc]", "unknown extra of Tunery 'gsc'. Did you mean 'gcs'"),
    ],
)
def test_bad_requirements(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        context(requirements=write(tmp_path, {"r.txt": line}))


def test_names_of_images_and_files_are_checked(tmp_path):
    made = context()
    assert made.image_in("localhost:5000/a/b") == f"localhost:5000/a/b:{made.digest}"
    assert made.image_in("me/train:v1") == "me/train:v1"
    for bad in (
        "",
        "https://r.invalid/a",
        "r.invalid/A",
        "-a",
        "a:",
        "a\n",
        "u:hunter2@r.invalid/a",
    ):
        with pytest.raises(InputError, match="is no image's name") as raised:
            made.image_in(bad)
        assert "hunter2" not in str(raised.value)
    with pytest.raises(InputError, match="by its digest"):
        made.image_in(f"a@sha256:{'0' * 64}")
    with pytest.raises(InputError, match="is no image's name"):
        context(parent="python\nRUN x")
    with pytest.raises(InputError, match="outside the project"):
        context(files={"../a": b""})
    with pytest.raises(InputError, match="lost can't be read"):
        context(files={"a": tmp_path / "lost"})


def test_storage_decides_the_extras():
    urls = ("s3://b/x", "gs://b", "abfs://c@a/x", "/mnt/runs", "s3", None)
    assert list(map(extras_for, urls)) == [("s3",), ("gcs",), ("azure",), (), (), ()]
