"""Downloads a checkpoint from the Hugging Face Hub: the files that will be read, and no others."""

import re
from glob import escape
from pathlib import Path
from typing import Any

from npusim.errors import NpusimError
from npusim.frontends.checkpoint.files import CONFIG_FILES, TEXT_FILES, WEIGHT_FILES, weight_files

HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/([\w./-]+)(?:@([\w./-]+))?")


def download_file(name: str) -> Path:
    """One file, named `owner/model/file` and perhaps `@revision`."""
    from huggingface_hub import hf_hub_download

    parts = HUB_FILE.fullmatch(name)
    assert parts
    repository, file, revision = parts.groups()
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # the client lets the errors of its transport through
        raise NpusimError(_reason(f"{repository}@{revision or 'main'}", error)) from None


def download(name: str, weights: bool) -> Path:
    """The folder of `owner/model` or `owner/model@revision`. Without `weights` it has only the config."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """Shows only if there is something to wait for."""

        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"delay": 1, "leave": False})  # type: ignore[no-untyped-call]

    repository, _, revision = name.partition("@")

    def fetch(revision: str | None, *patterns: str) -> Path:
        wanted = [*CONFIG_FILES, *patterns]
        try:
            folder = snapshot_download(
                repository, revision=revision, allow_patterns=wanted, ignore_patterns="*/*", tqdm_class=Bar
            )
        except Exception as error:  # the client lets the errors of its transport through
            raise NpusimError(_reason(name, error)) from None
        return Path(folder)

    folder = fetch(revision or None, *(TEXT_FILES if weights else ()))
    # The folder is named for its commit, which keeps all files to one even if the branch moves meanwhile.
    for pattern in WEIGHT_FILES if weights else ():
        if files := weight_files(fetch(folder.name, pattern), [pattern]):
            return fetch(folder.name, *(escape(path.name) for path in files))
    return folder


def _reason(name: str, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    repository, _, revision = name.partition("@")
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    # A failed download wraps the Hub's answer in an error about the cache.
    match error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error:
        case GatedRepoError():
            return (
                f"'{repository}' is gated: ask for access at https://huggingface.co/{repository}, then {log_in}. "
                "An estimate needs no access if the model has a short name, such as llama-3.1-8b"
            )
        case RevisionNotFoundError():
            return f"'{repository}' has no branch, tag or commit '{revision}' on Hugging Face"
        case RepositoryNotFoundError():
            return f"'{name}' is not a folder or a model on Hugging Face; check its name, or if it is private, {log_in}"
    reason = str(error).strip().partition("\n")[0]
    return f"'{name}' is not a folder, and cannot be fetched from Hugging Face: {reason}"
