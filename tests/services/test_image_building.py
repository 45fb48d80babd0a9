"""Real builds with Buildah and Podman, pushed to a real registry. No package index is in reach."""

import json
import sys
import zipfile
from pathlib import Path

import pytest

from tunery import __version__
from tunery import images as package

from support.images import PARENT, PAUSE, REGISTRY, images_apart

pytestmark = [pytest.mark.services, pytest.mark.timeout(600)]

GUARDED = "127.0.0.1:5001"
PASSWORD = "not-a-real-password"
HASHED = "$2b$04$1JkxqiIuhQXWyV/Ac5tZbu90VOzE.cPLkLDb5cgu5dIK3Oz5r1kwu"
ODD_NAME = 'data/a "b" $HOME *.txt'
ODD_WORDS = ["$HOME", 'say "é"; \\', ""]

PUBLISH = """
import json, sys
from pathlib import Path
from tunery.images.builders import local_builder, publish
from tunery.images.context import BuildContext, ImageRecipe
from tunery.model.errors import InputError
program, image, recipe = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
recipe["files"] = {name: text.encode() for name, text in recipe.get("files", {}).items()}
recipe["requirements"] = recipe.get("requirements") and Path(recipe["requirements"])
try:
    builder = local_builder(program)
    builder.check(image)
    publish(BuildContext(ImageRecipe(**recipe)), image, builder, None, print)
except InputError as error:
    print("Refused:", error)
"""
# As in Debian: there is only `python3`, and pip is told to keep off.
AWKWARD = """
rm /usr/local/bin/python
echo '[externally-managed]' > "$(echo /usr/local/lib/python3.*)/EXTERNALLY-MANAGED"
"""
BACKEND = """
import shutil
def build_wheel(folder, *_, **__):
    shutil.copy("plugin-1-py3-none-any.whl", folder)
    return "plugin-1-py3-none-any.whl"
"""
SCRIPT = f"""
import json, os, sys
import helper, plugin, s3fs, tunery
os.makedirs("runs/new")
print(json.dumps([os.getuid(), tunery.__version__, open({ODD_NAME!r}).read(), sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def images():
    with images_apart() as images:
        yield images


def publish(images, program, image, **recipe):
    return images.run(sys.executable, "-c", PUBLISH, program, image, json.dumps(recipe))


def wheel(folder, name, needs):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as archive:
        info = f"{name}-1.dist-info"
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\nRequires-Dist: {needs}\n"
        archive.writestr(f"{name}.py", "")
        archive.writestr(f"{info}/METADATA", about)
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")


def test_an_image_is_built_on_an_awkward_parent_and_again_only_after_a_change(images, tmp_path):
    container = images.run("buildah", "from", "--quiet", PARENT)
    images.run("buildah", "run", container, "sh", "-ec", AWKWARD)
    images.run("buildah", "config", "--user=1234", container)
    images.run("buildah", "commit", "--quiet", "--rm", container, f"{REGISTRY}/awkward:1")
    images.run("buildah", "push", "--quiet", f"{REGISTRY}/awkward:1")
    wheel(tmp_path / "wheels", "helper", needs="numpy")
    wheel(tmp_path / "my plugin", "plugin", needs="tunery[s3]")
    (tmp_path / "my plugin/backend.py").write_text(BACKEND)
    (tmp_path / "my plugin/pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    (tmp_path / "base.txt").write_text("--no-index\n-f wheels\nhelper\ntunery==0.0.1")
    (tmp_path / "requirements.txt").write_text("-r base.txt\n-e ./my plugin")
    image = f"{REGISTRY}/team/train:fixed"

    def build(program, text):
        return publish(
            images,
            program,
            image,
            parent=f"{REGISTRY}/awkward:1",
            requirements=str(tmp_path / "requirements.txt"),
            extras=["s3"],
            files={"main.py": SCRIPT, ODD_NAME: text},
            entrypoint=["python", "main.py", *ODD_WORDS],
        )

    def layers():
        return images.run("podman", "inspect", "--format={{json .RootFS.Layers}}", image).split(",")

    said = build("buildah", "first")
    assert said.endswith(f"Pushing {image}."), said
    assert "COPY project/ /" in said
    assert build("podman", "first") == f"Nothing has changed, so the image {image} is used again."
    before = layers()
    assert build("podman", "second").endswith(f"Pushing {image}.")
    assert layers()[:-1] == before[:-1]

    images.run("podman", "untag", image)
    printed = images.run("podman", "run", "--rm", "--network=host", image)
    assert json.loads(printed) == [1234, __version__, "second", ODD_WORDS]


def test_a_parent_that_will_not_do_is_refused(images):
    image = f"{REGISTRY}/team/refused"
    said = publish(images, "buildah", image, parent=PAUSE)
    assert "could not build the image. The parent image has no python. Choose one" in said
    assert "STEP" in said.partition("Refused:")[2]
    said = publish(images, "podman", image, parent=f"{REGISTRY}/lost:1")
    assert "The parent image can't be pulled" in said

    script = Path(package.__file__).with_name("prepare.sh").read_text()
    pretend = "echo 'import sys; sys.version_info = (3, 9)' > /tmp/sitecustomize.py"
    run = f'{pretend}; PYTHONPATH=/tmp sh -c "$0" prepare python 2>&1 || echo failed'
    assert images.run_in(PARENT, "sh", "-c", run, script).endswith("3.11 or later.\nfailed")


def test_a_registry_that_is_down_or_denies_is_detected_before_building(images):
    image = f"{GUARDED}/team/train"
    said = publish(images, "buildah", image, parent=PAUSE)
    assert said.startswith(f"Refused: the registry {GUARDED} can't be reached: Connection refused")
    (images.home / "users").write_text(f"me:{HASHED}\n")
    images.serve_registry(5001, f"auth: {{htpasswd: {{realm: r, path: {images.home}/users}}}}")
    said = publish(images, "buildah", image, parent=PAUSE)
    assert said.startswith(f"Refused: {GUARDED} denies the push. Run `buildah login {GUARDED}`")
    login = ["login", "--tls-verify=false", "--username=me", "--password-stdin", GUARDED]
    images.run("buildah", *login, input=PASSWORD)
    assert publish(images, "buildah", image, parent=PAUSE).startswith(f"Building {image}:")
