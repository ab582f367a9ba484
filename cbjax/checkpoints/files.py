"""Finds a checkpoint's files, and fetches them from the Hub if that is where they are."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm

INDEX = "model.safetensors.index.json"
FORMAT_FILE, FORMAT_VERSION = "cbjax.json", 1  # Of a converted folder.
TEKKEN = "tekken.json"  # Mistral's.
VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", TEKKEN
# The files that go with the weights in either format.
COMPANIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    TEKKEN,
    "*.jinja",
    "additional_chat_templates/*.jinja",
    "chat_template.json",
)
EXTRAS = "*processor_config.json", "LICENSE*", "NOTICE*"  # cbjax only passes these on.
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MODELOPT_FILE = "hf_quant_config.json"
QUANTIZERS_FILES = {
    MODELOPT_FILE: "ModelOpt",
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
}
SMALL_FILES = *COMPANIONS, *EXTRAS, *QUANTIZERS_FILES, INDEX, FORMAT_FILE, ADAPTER
# Without one of these, a model that has it would run, and give other results.
DECISIVE_FILES = "config.json", "generation_config.json", FORMAT_FILE, ADAPTER


@dataclasses.dataclass(frozen=True)
class Files:
    """A folder with a checkpoint's small files. For a Hub model, the weights come on request."""

    name: str
    folder: Path
    on_hub: bool

    @classmethod
    def find(cls, source: str | os.PathLike[str], revision: str | None = None) -> Self:
        name, path = os.fspath(source), Path(source).expanduser()
        if path.is_dir():
            if revision is not None:
                raise ValueError(f"revision applies to Hub models, and {name} is a folder")
            return cls(name, path.absolute(), on_hub=False)
        if path.suffix.lower() == ".gguf":
            raise ValueError(f"{name}: GGUF is not supported; use the unquantized safetensors")
        if path.exists():
            raise NotADirectoryError(f"{name} is a file; give the folder that holds config.json")
        if isinstance(source, os.PathLike):
            raise FileNotFoundError(f"there is no folder {name}; check the path")
        try:
            folder = _download(name, revision, SMALL_FILES)
        except FileNotFoundError as error:
            if not isinstance(error.__cause__, errors.IncompleteSnapshotError):
                raise
            # The Hub is out of reach. transformers caches only the files that it reads.
            folder = _download(name, revision, DECISIVE_FILES, local_files_only=True)
        return cls(name, folder, on_hub=True)

    def fetch(self, names: Iterable[str]) -> None:
        """`names` may be patterns."""
        missing = [name for name in names if not (self.folder / name).exists()]
        if self.on_hub and missing:
            _download(self.name, self.folder.name, missing)  # A snapshot is named after its commit.

    def remote_tensor_names(self, name: str) -> Iterable[str]:
        """Those in a safetensors file on the Hub, from its header alone."""
        if not self.on_hub:
            return ()
        try:
            return (
                huggingface_hub.HfApi()
                .parse_safetensors_file_metadata(self.name, name, revision=self.folder.name)
                .tensors
            )
        except Exception:  # Whatever is wrong with the file or the Hub, its download will report.
            return ()

    def matching(self, patterns: Iterable[str]) -> list[Path]:
        return sorted({path for x in patterns for path in self.folder.glob(x) if path.is_file()})

    def is_converted(self) -> bool:
        """Raises if it is in a format that this release does not know."""
        marker = self.read_json(FORMAT_FILE)
        if marker is not None and marker.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"{self.folder / FORMAT_FILE} has format_version {marker.get('format_version')!r}, "
                f"and this release reads {FORMAT_VERSION}; upgrade cbjax"
            )
        return marker is not None

    def read_json(self, name: str) -> dict[str, Any] | None:
        """None if there is no such file."""
        path = self.folder / name
        if not path.exists():
            return None
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return content


class _PatientBar(tqdm):
    """A download's progress bar, which stays hidden when everything is in the cache."""

    __init__ = functools.partialmethod(tqdm.__init__, delay=2)


def _download(
    name: str, revision: str | None, files: Iterable[str], local_files_only: bool = False
) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=list(files),
            tqdm_class=_PatientBar,
            local_files_only=local_files_only,
        )
    except errors.HFValidationError as error:
        raise FileNotFoundError(f"there is no folder {name}; check the path") from error
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated: ask for access at https://huggingface.co/{name}, "
            "then run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"{name} has no revision {revision!r}; check the name") from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a Hub model; check the spelling, "
            "or run `hf auth login` if it is private"
        ) from error
    except errors.IncompleteSnapshotError as error:
        raise FileNotFoundError(f"{name}: {error}") from error
    except errors.LocalEntryNotFoundError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name} is not a folder, is not cached, and the Hub did not supply it ({cause}); "
            "check the spelling and the connection"
        ) from error
    return Path(folder)
