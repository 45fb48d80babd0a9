"""Storage and the mailbox against Azurite, moto and the GCS emulator."""

import base64

import pytest

from support import storage
from support.network import loopback_only
from support.storage_contract import CHECKS

# The first run installs Azurite.
pytestmark = [pytest.mark.services, pytest.mark.timeout(600)]

SCHEMES = ["az", "s3", "gs"]
CONNECTION = "AZURE_STORAGE_CONNECTION_STRING"
WRONG_KEY = base64.b64encode(b"a key that the account does not have").decode()

MAKE = """
import fsspec
for scheme in ("az", "s3", "gs"):
    fsspec.filesystem(scheme).mkdir("things")
"""
CHECK = """
import os, sys
import tunery as tn
from tunery.storage import cloud_clients
from tunery.storage.location import Storage

cloud_clients.SECONDS_TO_ANSWER = float(os.getenv("PATIENCE", 60))
for url in sys.argv[1:]:
    try:
        Storage(url).check()
        print("fine")
    except tn.TuneryError as error:
        print(error)
"""
CUT = """
import os
from tunery.transport.mailbox import MailboxConnector, MailboxListener
from tunery.storage.location import Storage
from support.connections import RecordingReceiver
from support.project import wait_until
from support.proxy import Proxy
from support.storage import S3_PORT

listener = MailboxListener(Storage("s3://things/cut"), RecordingReceiver(echoes=True), "tag")
proxy, receiver = Proxy(S3_PORT), RecordingReceiver()
os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{proxy.port}"
connector = MailboxConnector(Storage("s3://things/cut"))
connection = connector.connect(receiver)
for number in range(3):
    proxy.cut()
    connection.send(b"%d" % number)
    wait_until(lambda: proxy.dropped)
    proxy.restore()
    proxy.dropped = 0
    receiver.wait_for(connection, number + 1)
print(receiver.frames[connection], receiver.causes)
connector.close()
listener.close()
"""


class Cloud:
    def __init__(self, network):
        self.network = network
        self.env = storage.azurite(network) | storage.moto(network) | storage.gcs_emulator(network)
        self.lines("-c", MAKE)

    def lines(self, *arguments, env=None):
        done = self.network.python(*arguments, env=self.env | (env or {}))
        assert done.stderr == ""
        return done.stdout.splitlines()


@pytest.fixture(scope="module")
def cloud():
    with loopback_only() as network:
        yield Cloud(network)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_contract(cloud, scheme):
    passed = cloud.lines("-m", "support.storage_contract", f"{scheme}://things/runs")
    assert passed == [check.__name__ for check in CHECKS]


def test_a_missing_bucket_is_named_and_not_made(cloud):
    urls = [f"{scheme}://{path}" for path in ("absent/runs", "things") for scheme in SCHEMES]
    missing = [
        f"{scheme}://absent does not exist. Check its name and account." for scheme in SCHEMES
    ]
    assert cloud.lines("-c", CHECK, *urls) == [*missing, "fine", "fine", "fine"]


def test_a_refusal_is_one_line_without_the_secret(cloud):
    env = {CONNECTION: storage.azure_connection(f"AccountKey={WRONG_KEY}")}
    urls = ["az://things/runs", "az://things/runs?sv=2024-11-04&sr=c&sp=w&sig=NotTheSignature"]
    by_key, by_token = cloud.lines("-c", CHECK, *urls, env=env)
    for message in (by_key, by_token):
        assert "az://things could not be written to" in message
        assert WRONG_KEY not in message
        assert "NotTheSignature" not in message


def test_a_silent_host_is_given_up(cloud):
    silent = "import socket, signal; s = socket.create_server(('127.0.0.1', 7000)); signal.pause()"
    cloud.network.serve(7000, storage.BIN / "python", "-c", silent)
    env = {
        "PATIENCE": "0.5",
        CONNECTION: storage.azure_connection(blob_port=7000),
        "AWS_ENDPOINT_URL": "http://127.0.0.1:7000",
        "STORAGE_EMULATOR_HOST": "http://127.0.0.1:7000",
    }
    messages = cloud.lines("-c", CHECK, *(f"{scheme}://things" for scheme in SCHEMES), env=env)
    assert ["did not answer within 0.5 s" in message for message in messages] == [True] * 3


def test_a_connection_survives_a_cut_link_to_its_bucket(cloud):
    assert cloud.lines("-c", CUT) == ["[b'0', b'1', b'2'] {}"]
