"""What decides a job's results. It is kept beside them, so that only the same job resumes."""

import contextlib
import dataclasses
import hashlib
import json
import os
import zlib
from pathlib import Path
from typing import Any

from cbjax.checkpoints.adapters import digest_of
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.files import COMPANIONS, TEKKEN, VOCABULARY_FILES
from cbjax.checkpoints.packed_tensors import MXFP4_PART
from cbjax.checkpoints.tensors import FLOATS
from cbjax.config import FP8
from cbjax.engine.input_processor import InputProcessor
from cbjax.engine.startup import Setup
from cbjax.jobs.behaviours import NEWEST, Behaviours
from cbjax.jobs.old_formats import OLD_RULES
from cbjax.jobs.results import writing
from cbjax.jobs.rules import Rules
from cbjax.jobs.shards import JOB_FILE
from cbjax.utils.device import default_dtype
from cbjax.utils.progress import status

Identity = dict[str, Any]


def format_of(output: Path) -> tuple[type[Rules], Behaviours]:
    """Returns the rules of the job that the output has results of, or else a new job's."""
    # What is wrong with a job file is reported when the job resumes.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        if output.stat().st_size:
            stored = json.loads(_job_path(output).read_bytes())
            if stored["format_version"] in OLD_RULES:
                return OLD_RULES[stored["format_version"]], Behaviours()
            return Rules, Behaviours(**stored["behaviours"])
    return Rules, NEWEST


def identify(setup: Setup, rules: Rules, input_digest: str) -> Identity:
    settings = rules.flags() | {
        "dtype": setup.config.dtype or default_dtype(setup.device),
        "kv_dtype": FP8 if setup.config.kv_dtype == FP8 else None,
        "quantization": "fp8" if setup.config.quantization == "fp8" else None,
        "max_model_len": setup.config.max_model_len,
        "max_image_pixels": setup.config.max_image_pixels if setup.config.vision else None,
        "logprobs_mode": None if setup.config.logprobs_mode == "raw" else "processed",
        **{f"adapter {name}": version for name, version in setup.adapters.versions.items()},
    }
    identity = {
        "format_version": rules.version,
        "behaviours": dataclasses.asdict(rules.behaviours),
        "model": _fingerprint(setup.checkpoint),
        "input": input_digest,
        "settings": {name: value for name, value in settings.items() if value is not None},
    }
    return json.loads(json.dumps(identity))


class JobFile:
    """The `.job` file beside an output, with the job's identity and its length limit."""

    def __init__(self, output: Path, identity: Identity) -> None:
        self._output, self._identity = output, identity
        self._path = _job_path(output)
        self._way_out = f"choose another --output, or delete {output} to start over"
        self.length_limit = 0  # Until it is read or settled.

    def resume(self) -> None:
        if not self._path.exists():
            raise FileExistsError(
                f"{self._output} exists, and without {self._path} cannot be resumed; "
                + self._way_out
            )
        try:
            changes = self._read_changes()
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(f"{self._path} is damaged; {self._way_out}") from error
        if changes:
            raise self._refusal(f"{' and '.join(changes)} changed; undo that")

    def settle(self, inputs: InputProcessor, longest_request: int | None) -> InputProcessor:
        """A first run writes the file. A later one is held to the same length limit."""
        if not self.length_limit:
            self.length_limit = min(inputs.max_len, longest_request or inputs.max_len)
            content = self._identity | {"length_limit": self.length_limit}
            with writing(self._path), self._path.open("w") as file:
                print(json.dumps(content, indent=2), file=file, flush=True)
                os.fsync(file.fileno())
        if inputs.max_len < self.length_limit:
            raise self._refusal(
                f"its requests had room for {self.length_limit} tokens and now have "
                f"{inputs.max_len}; {inputs.length_limit}"
            )
        return dataclasses.replace(inputs, max_len=self.length_limit)

    def _read_changes(self) -> list[str]:
        then, now = dict(json.loads(self._path.read_bytes())), self._identity
        if then["format_version"] != now["format_version"]:
            return ["the format's version"]
        is_old = then["format_version"] in OLD_RULES
        if not is_old and dict(then["behaviours"]).keys() - now["behaviours"].keys():
            return ["the release of cbjax, which was a later one,"]
        self.length_limit = int(then["length_limit"])
        if self.length_limit < 1:
            raise ValueError("length_limit must be positive")
        parts = {
            "model": "the model",
            "input": "--chat-columns, --chat-text, --sampling-columns or the input",
        }
        changes = [words for part, words in parts.items() if then[part] != now[part]]
        return changes + _changed_flags(dict(then["settings"]), now["settings"])

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self._output} cannot be resumed, since {cause}, {self._way_out}")


def _job_path(output: Path) -> Path:
    return output.with_name(output.name + JOB_FILE)


def _changed_flags(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"--{name.replace('_', '-')} (it was {then.get(name, 'unset')})"
        for name in then | now
        if then.get(name) != now.get(name)
    ]


def _fingerprint(checkpoint: Checkpoint) -> str:
    """From content, so that it survives a move or a conversion, and not a step of training."""
    assert checkpoint.files is not None
    files, tensors = checkpoint.files, checkpoint.tensors
    digest = hashlib.sha256()
    # transformers reads Mistral's own vocabulary only where there is no other.
    unread = [TEKKEN] if len(files.matching(VOCABULARY_FILES)) > 1 else []
    for folder in filter(None, [files, checkpoint.adapter_files]):
        for content in folder.read(x for x in COMPANIONS if x not in unread).values():
            digest.update(content)
    headers = tensors.headers
    names = sorted(
        x for x in headers if headers[x].dtype in (*FLOATS, FP8) or MXFP4_PART.fullmatch(x)
    )
    with status("Reading the model"):
        for name, tensor in zip(names, tensors.read(names), strict=True):
            checksum = zlib.crc32(tensor.ravel().view("uint8").data)  # Faster than SHA-256.
            digest.update(b"%s %d " % (name.encode(), checksum))
    if checkpoint.config.vision:
        digest.update(repr(checkpoint.config.vision.preprocessing).encode())
    if checkpoint.adapters:
        digest.update(digest_of(checkpoint.adapters).encode())
    return digest.hexdigest()
