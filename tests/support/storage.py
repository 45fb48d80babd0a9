"""Storage emulators in a `Network`. Each function starts one, and gives its clients' variables."""

import base64
import fcntl
import subprocess
import sys
from pathlib import Path

AZURITE_VERSION = "3.35.0"
ACCOUNT = "test"
KEY = base64.b64encode(b"a made-up key for an account that only the tests have").decode()
AWS_SECRET = "a-made-up-aws-secret"
BLOB_PORT, FILES_PORT, S3_PORT, GCS_PORT = 10000, 10004, 5000, 9023

BIN = Path(sys.executable).parent


def azure_connection(credential=f"AccountKey={KEY}", blob_port=BLOB_PORT):
    return (
        f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};{credential};"
        f"BlobEndpoint=http://127.0.0.1:{blob_port}/{ACCOUNT};"
        f"FileEndpoint=http://127.0.0.1:{FILES_PORT}/{ACCOUNT}"
    )


def azurite(network):
    flags = ["--inMemoryPersistence", "--disableTelemetry", "--silent", "--skipApiVersionCheck"]
    address = ["--blobHost", "127.0.0.1", "--blobPort", BLOB_PORT]
    accounts = {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    network.serve(BLOB_PORT, _installed_azurite(), *address, *flags, env=accounts)
    return {"AZURE_STORAGE_CONNECTION_STRING": azure_connection()}


def azure_files(network, shares):
    """Start a fake Azure Files, which lists the folders in `shares` as the account's shares."""
    network.serve(FILES_PORT, sys.executable, "-m", "support.storage_servers", "shares", shares)
    return {"AZURE_STORAGE_CONNECTION_STRING": azure_connection()}


def moto(network):
    offline = {"AWS_EC2_METADATA_DISABLED": "true"}
    network.serve(S3_PORT, BIN / "moto_server", "-H", "127.0.0.1", "-p", S3_PORT, env=offline)
    return offline | {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": AWS_SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{S3_PORT}",
    }


def gcs_emulator(network):
    address = ["--host", "127.0.0.1", "--port", GCS_PORT]
    network.serve(GCS_PORT, BIN / "gcp-storage-emulator", "start", *address, "--in-memory")
    return {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{GCS_PORT}",
        "NO_GCE_CHECK": "true",
        "FSSPEC_GCS": '{"token": "anon", "project": "test"}',
    }


def small_pages(network, port):
    """Serves the emulator at `port` again at `port + 1`, with a few names to a page."""
    network.serve(port + 1, sys.executable, "-m", "support.storage_servers", "pages", port)


def requests_to(network, port):
    """Return the requests that the fake or `small_pages` at this port has had, one to a line."""
    return (network.home / f"{port}.log").read_text().splitlines()


def _installed_azurite():
    """Install Azurite in the tests' environment. npm needs a registry, so it runs outside."""
    folder = Path(sys.prefix) / "azurite"
    folder.mkdir(exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (stamp := folder / f".installed-{AZURITE_VERSION}").exists():
            flags = ["--prefix", folder, "--no-package-lock", "--no-audit", "--no-fund"]
            subprocess.run(["npm", "install", *flags, f"azurite@{AZURITE_VERSION}"], check=True)
            stamp.touch()
    return folder / "node_modules/.bin/azurite-blob"
