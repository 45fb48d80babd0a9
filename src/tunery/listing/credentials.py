"""Recognizes the files in which well-known tools keep credentials."""

import re
from contextlib import suppress
from fnmatch import translate
from pathlib import Path

_NAMES = (
    *(".env", ".env.*", "*.env", ".envrc", ".secrets", ".secrets.*"),
    *(f"secrets.{suffix}" for suffix in ("json", "toml", "yaml", "yml")),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.keytab"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", ".ssh", ".gnupg", ".password-store"),
    *(".netrc", "_netrc", ".git-credentials", ".htpasswd", ".vault-token", ".*_history"),
    *(".npmrc", ".yarnrc.yml", ".pypirc", "pip.conf", ".condarc", ".dockercfg"),
    *(".pgpass", ".pg_service.conf", ".my.cnf", ".mylogin.cnf"),
    *(".aws", ".azure", ".oci", ".kube", "kubeconfig", "*.kubeconfig"),
    *(".boto", ".s3cfg", "rclone.conf", ".terraformrc", "*.tfstate", "*.tfstate.backup"),
    *("*credentials*.json", "*service[-_]account*.json", "client_secret*.json"),
    *(".kaggle", "kaggle.json", ".databrickscfg", ".comet.config", "clearml.conf", ".modal.toml"),
)
_IN_FOLDERS = (
    *(".docker/config.json", "containers/auth.json", ".dvc/config.local", "pypoetry/auth.toml"),
    *(".config/gcloud", "gh/hosts.yml", "*huggingface/token", "huggingface/stored_tokens"),
    *(".cargo/credentials*", ".gem/credentials", ".m2/settings.xml", ".aws/*", ".ssh/*", ".kube/*"),
)
_NAME, _IN_FOLDER = (re.compile("|".join(map(translate, each))) for each in (_NAMES, _IN_FOLDERS))
_KEY = re.compile(
    rb'-----BEGIN [A-Z ]*PRIVATE KEY|"refresh_token"\s*:\s*"'
    rb"|aws_secret_access_key\s*=\s*[\w/+]{40}"
)
_LARGEST_KEY = 20_000


def is_credentials_name(name: str) -> bool:
    return _NAME.match(name) is not None


def holds_credentials(path: Path) -> bool:
    """Judges a file or a folder by its name, a link by where it leads, and a file by its text."""
    for each in (path, path.resolve()) if path.is_symlink() else (path,):
        if is_credentials_name(each.name) or _IN_FOLDER.match(f"{each.parent.name}/{each.name}"):
            return True
    # Google's keys are named after their project.
    with suppress(OSError):
        is_small_file = path.is_file() and path.stat().st_size < _LARGEST_KEY
        if is_small_file and path.suffix not in (".py", ".ipynb"):
            return _KEY.search(path.read_bytes()) is not None
    return False
