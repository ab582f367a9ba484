"""Downloads a model's files from the Hugging Face Hub, into the cache that transformers uses."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, http_backoff, tqdm

ATTEMPTS = 3
OUT_OF_REACH = errors.LocalEntryNotFoundError, errors.IncompleteSnapshotError


def download(
    name: str, revision: str | None, wanted: Iterable[str], needed: Iterable[str] | None = None
) -> Path:
    """Fetches the files that match the `wanted` patterns, and returns their snapshot's folder.

    If the Hub does not supply them, a cached snapshot that has the `needed` ones will do, since
    transformers caches only the files that it reads.
    """
    try:
        try:
            return _snapshot_with_retries(name, revision, list(wanted))
        except (errors.IncompleteSnapshotError, errors.GatedRepoError):
            with contextlib.suppress(*OUT_OF_REACH):
                if needed is not None:
                    return _snapshot(name, revision, list(needed), local_files_only=True)
            raise
    except Exception as error:  # The HTTP client's errors have no common class with the Hub's.
        raise _explained(error, name, revision) from error


def listing(name: str, snapshot: Path) -> set[str] | None:
    """Returns the names of all of a snapshot's files, or None if the Hub has never listed them."""
    try:
        files = huggingface_hub.get_cached_repo_tree(name, revision=snapshot.name)
    except errors.CachedRepoTreeNotFoundError:
        return None
    return {file.path for file in files}


def tensor_names(name: str, snapshot: Path, file: str) -> Iterable[str]:
    """Returns the names in a safetensors file on the Hub, from its header alone."""
    api = huggingface_hub.HfApi()
    try:
        return api.parse_safetensors_file_metadata(name, file, revision=snapshot.name).tensors
    except Exception:  # Whatever is wrong with the file or the Hub, its download will report.
        return ()


class _PatientBar(tqdm):
    """A download's progress bar, which stays hidden when everything is in the cache."""

    __init__ = functools.partialmethod(tqdm.__init__, delay=2)


def _snapshot(
    name: str, revision: str | None, patterns: list[str], local_files_only: bool = False
) -> Path:
    folder = huggingface_hub.snapshot_download(
        name,
        revision=revision,
        allow_patterns=patterns,
        tqdm_class=_PatientBar,
        local_files_only=local_files_only,
    )
    return Path(folder)


def _snapshot_with_retries(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Tries again if the Hub was too busy to list the files. It retries downloads by itself."""
    for _ in range(ATTEMPTS - 1):
        try:
            folder = _snapshot(name, revision, patterns)
        except OUT_OF_REACH:
            if not _wait_for_hub(name):
                raise
        else:  # A snapshot with no listing is whatever an earlier program left in the cache.
            if listing(name, folder) is not None or not _wait_for_hub(name):
                return folder
    return _snapshot(name, revision, patterns)


def _wait_for_hub(name: str) -> bool:
    """Waits as long as a busy Hub asks, and says whether it answers now."""
    try:
        reply = http_backoff(
            "GET",
            f"{constants.ENDPOINT}/api/models/{name}",
            headers=build_hf_headers(),
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
            retry_on_exceptions=(),  # With no connection, the cache should serve at once.
        )
    except Exception:
        return False
    return reply.status_code < 400


def _explained(error: Exception, name: str, revision: str | None) -> OSError:
    """Returns an error of one line, with the remedy."""
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    match error:
        case errors.HFValidationError():
            return FileNotFoundError(f"there is no folder {name}; check the path")
        case errors.GatedRepoError():
            return PermissionError(
                f"{name} is gated: ask for access at https://huggingface.co/{name}, "
                "then run `hf auth login`"
            )
        case errors.RevisionNotFoundError():
            return FileNotFoundError(f"{name} has no revision {revision!r}; check the name")
        case errors.RepositoryNotFoundError():
            return FileNotFoundError(
                f"{name} is neither a folder nor a Hub model; check the spelling, "
                "or run `hf auth login` if it is private"
            )
        case errors.IncompleteSnapshotError():
            return FileNotFoundError(f"{name}: {error}")
        case errors.LocalEntryNotFoundError():
            return FileNotFoundError(
                f"{name} is not a folder, is not cached, and the Hub did not supply it ({cause}); "
                "check the spelling and the connection"
            )
    return OSError(f"{name} could not be downloaded ({cause}); try again")
