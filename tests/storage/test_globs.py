"""Listing files for file parameters, without a cloud. tests/services covers the clouds."""

import sys
from pathlib import Path

import fsspec
import pytest

import tunery as tn
from tunery.storage import cloud_clients
from tunery.storage.globs import list_files

KEY, OTHER_KEY = "a2V5LW9uZQ==", "a2V5LXR3bw=="


@pytest.fixture(autouse=True)
def no_azure_account(monkeypatch):
    for name in (cloud_clients._CONNECTION, *cloud_clients._KEYS, *cloud_clients._ACCOUNTS):
        monkeypatch.delenv(name, raising=False)


def test_local_files_do_not_load_fsspec(project):
    for name in ("data/b.csv", "data/in/a.csv", "data/folder.csv/c.txt"):
        project.write(name, "")
    script = """
        import sys, tunery as tn
        space = {"f": tn.Files("data/**/*.csv"), "g": tn.Files("file://data/*.csv")}
        sweep = tn.simulate(lambda _: [(1, {"x": 0})], space, search="grid")
        print(*(file for trial in sweep.trials for file in trial.config.values()))
        print("fsspec" in sys.modules)
    """
    printed = project.python(project.write("s.py", script)).stdout
    assert printed.split() == ["data/b.csv", "data/b.csv", "data/in/a.csv", "data/b.csv", "False"]


def test_any_fsspec_store_is_listed():
    memory = fsspec.filesystem("memory")
    memory.pipe({"/listed/a.csv": b"", "/listed/in/b.csv": b"", "/listed/c.txt": b""})
    assert list_files(Path(), "memory://listed/*.csv") == ["memory://listed/a.csv"]
    assert len(list_files(Path(), "memory://listed/**/*.csv")) == 2
    memory.rm("/listed", recursive=True)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("memory://id:Hush/Hush@b/*", "holds a password, key or SAS token"),
        ("memory://b/*.csv?sv=2024&sig=HushHush", "holds a password, key or SAS token"),
        ("memory://b/a?X-Amz-Signature=HushHush", "holds a password, key or SAS token"),
        ("memory://b", "must name one bucket"),
        ("memory://b*/a", "must name one bucket"),
        ("memory://b/**.csv", "must stand alone"),
        ("memory://absent/*", "memory://absent does not exist"),
        ("s33://b/*", "Did you mean 's3'"),
        ("azfiles://share/*", "no storage account is named"),
    ],
)
def test_a_bad_url_is_one_error_that_shows_no_secret(pattern, cause):
    with pytest.raises(tn.TuneryError, match=cause) as caught:
        tn.simulate(lambda _: [], {"f": tn.Files(pattern)})
    assert "Hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("scheme", "extra"), [("az", "azure"), ("azfiles", "azure"), ("s3", "s3"), ("gs", "gcs")]
)
def test_a_missing_extra_gives_the_pip_command(monkeypatch, scheme, extra):
    for module in ("adlfs", "azure", "azure.core.exceptions", "s3fs", "gcsfs"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(tn.TuneryError, match=rf"pip install 'tunery\[{extra}\]'"):
        list_files(Path(), f"{scheme}://things@test/*")


def test_an_azure_key_is_taken_only_for_its_own_account(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"AccountName=one;AccountKey={KEY}")
    assert (
        cloud_clients.AzureAccount("").secrets == cloud_clients.AzureAccount("one").secrets == {KEY}
    )
    assert cloud_clients.AzureAccount("one", OTHER_KEY).secrets == {OTHER_KEY}
    with pytest.raises(tn.TuneryError, match="no key for the storage account 'two'"):
        cloud_clients.AzureAccount("two").blob_options()

    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", OTHER_KEY)
    assert cloud_clients.AzureAccount("two.blob.core.chinacloudapi.cn").string() == (
        "defaultendpointsprotocol=https;accountname=two;endpointsuffix=core.chinacloudapi.cn;"
        f"accountkey={OTHER_KEY}"
    )
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "three")
    assert cloud_clients.AzureAccount("two").secrets == set()
