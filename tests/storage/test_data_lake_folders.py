"""Removing folders in Azure Data Lake Storage, where a folder outlives its files."""

from tunery.storage.location import Storage


class DataLake:
    """Imitates adlfs on an account with a hierarchical namespace."""

    async_impl = False

    def __init__(self):
        self.files, self.folders = set(), set()

    def pipe_file(self, path, data):
        self.files.add(path)
        self.folders |= {path.rsplit("/", depth)[0] for depth in range(1, path.count("/"))}

    def find(self, path, withdirs=False):
        found = self.files | self.folders if withdirs else self.files
        return [name for name in found if name.startswith(f"{path}/")]

    def rm_file(self, path):
        if path not in self.files | self.folders:
            raise FileNotFoundError(path)
        if self.find(path, withdirs=True):
            raise OSError("This operation is not permitted on a non-empty directory.")
        self.files.discard(path)
        self.folders.discard(path)


def test_a_folder_is_removed_with_the_empty_folders_in_it():
    storage, lake = Storage("az://container/runs"), DataLake()
    storage._backend._connection = (lake, "container")
    for name in ("old/down/a/open", "old/up/open", "older"):
        storage.write(name, b"")
    storage.remove_files("old/down/a/open", "old/up/open")
    storage.remove("old", "absent")
    assert (lake.files, lake.folders) == ({"container/runs/older"}, {"container/runs"})
