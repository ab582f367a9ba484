"""Loads a tokenizer from a checkpoint's files, as `AutoTokenizer` would."""

import copy
import importlib.util
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cbjax.checkpoints.files import VOCABULARY_FILES, Files
from cbjax.text.tokenizer import Tokenizer
from cbjax.utils.transformers_import import import_transformers


def given_tokenizer(source: Any) -> Tokenizer:
    """From a user's transformers tokenizer, or the Hub id or folder of one."""
    if not isinstance(source, str | os.PathLike):
        # Each call sets options, such as truncation, on it.
        return Tokenizer(copy.deepcopy(source))
    if (tokenizer := load_tokenizer(Files.find(source))) is None:
        raise FileNotFoundError(f"{source} has none of {', '.join(VOCABULARY_FILES)}")
    return tokenizer


def tokenizer_in(contents: Mapping[str, bytes], name: str, settings: Any) -> Tokenizer | None:
    """Loads a tokenizer from the contents of a checkpoint's files, which may be gone by now."""
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), contents)
        return load_tokenizer(Files(name, Path(folder), on_hub=False), settings)


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def load_tokenizer(files: Files, settings: Any = None) -> Tokenizer | None:
    """The tokenizer in these files, if there is one. `settings` is transformers' config."""
    # Without a vocabulary, transformers would build an empty tokenizer and not complain.
    vocabularies = [path.name for path in files.matching(VOCABULARY_FILES)]
    if not vocabularies:
        return None
    try:
        settings = copy.copy(settings) or _settings_in(files)
        # transformers repairs some tokenizers by their Hub id, which the cache's folder lacks.
        settings.name_or_path = files.name
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(
            files.folder, config=settings, trust_remote_code=False, mistral_format=False
        )
        if not tokenizer.chat_template:  # A multimodal checkpoint may leave it to a processor.
            processor = files.read_json("chat_template.json") or {}
            tokenizer.chat_template = processor.get("chat_template")
        return Tokenizer(tokenizer)
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        if vocabularies == ["tokenizer.model"] and not importlib.util.find_spec("sentencepiece"):
            raise ValueError(
                f"{files.name} has only a tokenizer.model; `pip install sentencepiece` to read it"
            ) from error
        raise ValueError(f"{files.name}: the tokenizer's files do not load: {error}") from error


def _settings_in(files: Files) -> Any:
    """The config that transformers would choose a tokenizer's class by."""
    transformers = import_transformers()
    try:
        return transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    except (ValueError, OSError):  # A tokenizer needs no model that transformers knows.
        return transformers.PreTrainedConfig.from_pretrained(files.folder)
