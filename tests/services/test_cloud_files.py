"""File parameters against Azurite, moto, the GCS emulator and a fake Azure Files."""

import base64
import json
from urllib.parse import unquote

import pytest

from support import storage
from support.network import loopback_only

# The first run installs Azurite.
pytestmark = [pytest.mark.services, pytest.mark.timeout(600)]

FLAT = [f"data/{number:02}.csv" for number in range(17)]
DEEP = ["data/deep/er/x.csv", "data/deep/é #1 & y.csv"]
FILES = [*FLAT, *DEEP, "data/a.csv.bak", "data2/z.csv", "top.csv"]
WRONG_KEY = base64.b64encode(b"a key that the account does not have").decode()
CONNECTION = "AZURE_STORAGE_CONNECTION_STRING"

FILL = """
import json, sys, fsspec
from azure.storage.blob import generate_container_sas

for scheme in ("az", "s3", "gs"):
    system = fsspec.filesystem(scheme)
    system.mkdir("things")
    for name in json.loads(sys.argv[1]):
        system.pipe_file(f"things/{name}", b"1")
print(generate_container_sas("test", "things", sys.argv[2], permission="rl", expiry="2099-01-01"))
"""
# Each case is variables to set and a glob. One process serves them all, as the clients load slowly.
LIST = """
import json, os, sys
from pathlib import Path
import tunery as tn
from tunery.runtime.plan import Plan
from tunery.model.options import Options
from tunery.space.grid import Grid
from tunery.storage import cloud_clients

usual = cloud_clients.SECONDS_TO_ANSWER
for env, pattern in json.loads(sys.argv[1]):
    os.environ.update(env)
    cloud_clients.SECONDS_TO_ANSWER = float(env.get("PATIENCE", usual))
    try:
        plan = Plan({"f": tn.Files(pattern)}, Options.parse({"search": "grid"}), Path())
        print(json.dumps([config["f"] for config in Grid(plan.space)]))
    except tn.TuneryError as error:
        print(json.dumps(str(error)))
"""


class Cloud:
    def __init__(self, network, shares):
        self.network = network
        self.env = storage.azurite(network) | storage.moto(network) | storage.gcs_emulator(network)
        storage.azure_files(network, shares)
        for port in (storage.BLOB_PORT, storage.S3_PORT, storage.GCS_PORT):
            storage.small_pages(network, port)
        filled = network.python("-c", FILL, json.dumps(FILES), storage.KEY, env=self.env)
        self.sas = filled.stdout.strip()

    def listed(self, *cases):
        done = self.network.python("-c", LIST, json.dumps(cases), env=self.env)
        assert done.stderr == ""
        return [json.loads(line) for line in done.stdout.splitlines()]

    def tunery(self, *arguments, env=None, **options):
        return self.network.python(
            "-m", "tunery", *arguments, env=self.env | (env or {}), **options
        )


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    shares = tmp_path_factory.mktemp("shares")
    for name in FILES:
        (shares / "things" / name).parent.mkdir(parents=True, exist_ok=True)
        (shares / "things" / name).touch()
    with loopback_only() as network:
        yield Cloud(network, shares)


@pytest.mark.parametrize(
    ("scheme", "port", "next_page"),
    [
        ("az", storage.BLOB_PORT + 1, "marker="),
        ("azfiles", storage.FILES_PORT, "marker="),
        ("s3", storage.S3_PORT + 1, "continuation-token="),
        ("gs", storage.GCS_PORT + 1, "pageToken="),
    ],
)
def test_listings_are_paged_and_recursive(cloud, scheme, port, next_page):
    address = f"http://127.0.0.1:{port}"
    # A page size that is added on the way would spoil an account key's signature.
    sas = storage.azure_connection(f"SharedAccessSignature={cloud.sas}", port)
    env = {
        "az": {CONNECTION: sas},
        "s3": {"AWS_ENDPOINT_URL": address},
        "gs": {"STORAGE_EMULATOR_HOST": address},
    }.get(scheme, {})
    expected = {
        "data/*.csv": FLAT,
        "data/**/*.csv": FLAT + DEEP,
        "**": FILES,
        "*/?.csv": ["data2/z.csv"],
        "*": ["top.csv"],
        "data/03.csv": ["data/03.csv"],
    }
    empty = ["things/data/*.png", "things/nowhere/*", "things/nowhere/**", "things/top.csv/**"]
    globs = [*(f"things/{glob}" for glob in expected), *empty, "absent/*.csv"]
    *results, missing = cloud.listed(*((env, f"{scheme}://{glob}") for glob in globs))

    for names, result in zip(expected.values(), results, strict=False):
        assert result == sorted(f"{scheme}://things/{name}" for name in names)
    assert all("no file matches" in result for result in results[len(expected) :])
    # The token is for one container, so the server won't say whether there is another.
    assert f"://absent {'could not be listed' if scheme == 'az' else 'does not exist'}" in missing
    assert sum(next_page in line for line in storage.requests_to(cloud.network, port)) >= 6


def test_azure_faults_are_one_line_without_the_secret(cloud):
    wrong_key = {CONNECTION: storage.azure_connection(f"AccountKey={WRONG_KEY}")}
    bad_sas = "sv=2024-11-04&sr=c&sp=rl&se=2099-01-01&sig=NotTheRightSignature"
    wrong_sas = {CONNECTION: storage.azure_connection(f"SharedAccessSignature={bad_sas}")}
    missing, named, *refused = cloud.listed(
        ({}, "az://absent/*"),
        ({}, "abfs://things@test.dfs.core.windows.net/*"),
        (wrong_key, "az://things/**"),
        (wrong_key, "azfiles://things/**"),
        (wrong_sas, "az://things/*"),
        (wrong_sas, "azfiles://things/*"),
    )
    assert "az://absent does not exist" in missing
    assert named == ["abfs://things@test.dfs.core.windows.net/top.csv"]
    for message in refused:
        assert "could not be listed" in message
        assert "Check the account's key or SAS token" in message
        assert not any(part in message for part in (WRONG_KEY, "NotTheRightSignature", "\n"))


def test_s3_names_credentials_that_are_refused(cloud):
    # Checks signatures from the first request on, and knows no user.
    strict = {"INITIAL_NO_AUTH_ACTION_COUNT": "0", "AWS_EC2_METADATA_DISABLED": "true"}
    cloud.network.serve(5010, storage.BIN / "moto_server", "-H127.0.0.1", "-p5010", env=strict)
    env = {"AWS_ENDPOINT_URL": "http://127.0.0.1:5010"}
    for message in cloud.listed((env, "s3://things/*"), (env, "s3://things/**")):
        assert "could not be listed" in message
        assert "AWS_ACCESS_KEY_ID" in message
        assert storage.AWS_SECRET not in message


def test_a_host_that_stays_silent_is_not_retried_for_minutes(cloud):
    silent = "import socket, signal; s = socket.create_server(('127.0.0.1', 7000)); signal.pause()"
    cloud.network.serve(7000, storage.BIN / "python", "-c", silent)
    env = {
        "PATIENCE": "0.5",
        CONNECTION: storage.azure_connection()
        .replace(":10000", ":7000")
        .replace(":10004", ":7000"),
        "AWS_ENDPOINT_URL": "http://127.0.0.1:7000",
        "STORAGE_EMULATOR_HOST": "http://127.0.0.1:7000",
    }
    messages = cloud.listed(*((env, f"{s}://things/*") for s in ("az", "azfiles", "s3", "gs")))
    assert ["did not answer within 0.5 s" in message for message in messages] == [True] * 4


def file_param(**changes):
    entry = {
        "paramType": "FileParam",
        "parameterName": "DATA",
        "storageAccountName": storage.ACCOUNT,
        "storageAccountKey": storage.KEY,
        "storageType": "BLOB",
        "container": "things",
        "mountPath": "bfs",
        "mountMethod": "JOB",
    }
    return json.dumps({"params": [entry | changes]}, indent=1)


@pytest.mark.parametrize(
    ("changes", "root"),
    [
        ({}, "$AZ_BATCHAI_JOB_MOUNT_ROOT"),
        (
            {"storageType": "FILE", "fileshare": "things", "mountMethod": "CLUSTER"},
            "$AZ_BATCHAI_MOUNT_ROOT",
        ),
    ],
)
def test_defects_14_and_15_directory_and_whole_filter(cloud, project, changes, root):
    only = {"directory": "data", "filterStr": r".*\.csv", "storageAccountKey": ""}
    project.write("p.json", file_param(**changes, **only))
    jobs = json.loads(cloud.tunery("plan", "p.json", "--json").stdout)["jobs"]
    assert [job["config"]["DATA"] for job in jobs] == [f"{root}/bfs/{n}" for n in FLAT + DEEP]


def test_defect_16_a_key_in_the_file_reaches_no_output_and_no_record(cloud, project):
    project.write("p.json", file_param(directory="data/deep"))
    project.write("train.py", "import sys; print('got', sys.argv[1]); print('loss=1')")
    flags = ["p.json", "--command", "python train.py PARAM_DATA", "--minimize", "loss"]
    # The file's key wins over this one.
    env = {
        CONNECTION: storage.azure_connection(f"AccountKey={WRONG_KEY}"),
        "AZ_BATCHAI_JOB_MOUNT_ROOT": "/my mounts",
    }
    runs = [cloud.tunery(name, *flags, env=env) for name in ("convert", "run")]

    written = b"".join(f.read_bytes() for f in (project / "tunery-runs").rglob("*") if f.is_file())
    assert all(f"got /my mounts/bfs/{name}".encode() in written for name in DEEP)
    assert storage.KEY.encode() not in written
    assert "$AZ_BATCHAI_JOB_MOUNT_ROOT/bfs/data/deep/er/x.csv" in runs[0].stdout
    assert not any(storage.KEY in unquote(run.stdout + run.stderr) for run in runs)


def test_a_wrong_key_in_the_file_names_its_parameter(cloud, project):
    project.write("p.json", file_param(storageAccountKey=WRONG_KEY))
    [line] = cloud.tunery("plan", "p.json", status=2).stderr.splitlines()
    assert "p.json:3: params[0]: az://things@test could not be listed" in line
    assert WRONG_KEY not in line
