"""Finds a checkpoint's files, and fetches them from the Hub if that is where they are."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from cbjax.checkpoints import hub
from cbjax.checkpoints.staging import recover

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FORMAT_FILE, FORMAT_VERSION = "cbjax.json", 1  # Of a converted folder.
WEIGHTS = "weights"  # The Orbax checkpoint in a converted folder.
TEKKEN = "tekken.json"  # Mistral's.
VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", TEKKEN
TOKENIZER_FILES = (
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
)
PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = "*processor_config.json"
# The files that go with the weights in either format.
COMPANIONS = "config.json", "generation_config.json", *TOKENIZER_FILES, PROCESSOR_TEMPLATE
# Those that a trainer may have changed, and saved beside an adapter.
INPUT_FILES = *TOKENIZER_FILES, PROCESSOR_TEMPLATE, PROCESSOR_FILES
# For transformers' `trust_remote_code`, which Kimi's tokenizer needs. cbjax runs none of it.
REMOTE_CODE = "configuration_*.py", "modeling_*.py", "tokenization_*.py", "tiktoken.model"
# What sentence-transformers applies behind a backbone.
SENTENCE_FILES = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    *(f"*_{module}/*" for module in ("Pooling", "Dense", "LayerNorm", "Normalize")),
)
# A save and a conversion pass these on.
EXTRAS = PROCESSOR_FILES, *REMOTE_CODE, *SENTENCE_FILES, "LICENSE*", "NOTICE*"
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


class Stamp(NamedTuple):
    """What tells one version of a file from the next."""

    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


@dataclasses.dataclass(frozen=True)
class Files:
    """A folder with a checkpoint's small files. For a Hub model, the weights come on request.

    Attributes:
        stamps: Those of a local folder's files when it was found. A Hub snapshot never changes.
    """

    name: str
    folder: Path
    on_hub: bool
    stamps: dict[Path, Stamp] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def find(cls, source: str | os.PathLike[str], revision: str | None = None) -> Self:
        name = os.fspath(source)
        path = Path(source).expanduser()
        recover(path)
        if path.is_dir():
            if revision is not None:
                raise ValueError(f"revision applies to Hub models, and {name} is a folder")
            folder = path.absolute()
            return cls(name, folder, on_hub=False, stamps=_stamps_in(folder))
        if path.suffix.lower() == ".gguf":
            raise ValueError(f"{name}: GGUF is not supported; use the unquantized safetensors")
        if path.exists():
            raise NotADirectoryError(f"{name} is a file; give the folder that holds config.json")
        if isinstance(source, os.PathLike):
            raise FileNotFoundError(f"there is no folder {name}; check the path")
        folder = hub.download(name, revision, wanted=SMALL_FILES, needed=DECISIVE_FILES)
        return cls(name, folder, on_hub=True)

    @property
    def is_unchanged(self) -> bool:
        """Whether the folder still has the version that was found."""
        return self.on_hub or _stamps_in(self.folder) == self.stamps

    @property
    def has_same_weights(self) -> bool:
        """As `is_unchanged`, whatever has been done to the small files."""
        now = _stamps_in(self.folder)
        small = self.matching(SMALL_FILES)
        return all(now.get(path) == then for path, then in self.stamps.items() if path not in small)

    @contextlib.contextmanager
    def one_version(self) -> Iterator[None]:
        """Raises `OSError` if the folder has changed by the end of a block that reads it."""
        try:
            yield
        except (ValueError, OSError):
            if self.is_unchanged:
                raise
        if not self.is_unchanged:
            raise self.changed_error()

    def changed_error(self) -> OSError:
        return OSError(f"{self.name} was changed or replaced while it was read; read it again")

    def has(self, name: str) -> bool:
        """Whether there is such a file, even if it has yet to be downloaded."""
        if (self.folder / name).exists():
            return True
        return self.on_hub and name in (hub.listing(self.name, self.folder) or ())

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads those of a Hub model's files that are missing. `names` may be patterns."""
        missing = [name for name in names if not (self.folder / name).exists()]
        if self.on_hub and missing:
            commit = self.folder.name
            hub.download(self.name, commit, wanted=missing)

    def matching(self, patterns: Iterable[str]) -> list[Path]:
        return sorted({path for x in patterns for path in self.folder.glob(x) if path.is_file()})

    def read(self, patterns: Iterable[str]) -> dict[str, bytes]:
        """Returns the contents of the files that match, by their names in the folder."""
        with self.one_version():
            paths = self.matching(patterns)
            return {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in paths}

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


def with_files_of_adapter(base: Files, adapter: Files) -> dict[str, bytes]:
    """Returns the contents of a base's small files, with an adapter's `INPUT_FILES` in their place.

    A tokenizer and an image processor are each replaced whole, so that no old file outranks a new.
    """
    replaced: set[str] = set()
    if adapter.matching(VOCABULARY_FILES):
        replaced.update(TOKENIZER_FILES)
    if adapter.matching([PROCESSOR_FILES]):
        replaced.add(PROCESSOR_FILES)
    kept = [pattern for pattern in (*COMPANIONS, *EXTRAS) if pattern not in replaced]
    return base.read(kept) | adapter.read(INPUT_FILES)


def _stamps_in(folder: Path) -> dict[Path, Stamp]:
    stamps: dict[Path, Stamp] = {}
    for pattern in *SMALL_FILES, "*.safetensors", f"{WEIGHTS}/*":
        with contextlib.suppress(FileNotFoundError):  # An overwrite may be moving the folder.
            stamps |= {
                path: Stamp.of(path.stat()) for path in folder.glob(pattern) if path.exists()
            }
    return stamps
