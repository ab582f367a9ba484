"""Tells from a checkpoint's class what follows its last norm: logits, labels' scores or nothing."""

import dataclasses
from typing import Any

from cbjax.models.config import Classifier, DecoderConfig

GENERATORS = "ForCausalLM", "ForConditionalGeneration", "LMHeadModel"
CLASSIFIER = "ForSequenceClassification"
BACKBONE = "Model"


def with_head(config: DecoderConfig, settings: Any) -> DecoderConfig:
    """Returns the config with the head of the class that transformers' `settings` name.

    A classifier or a backbone has to be transformers' class for the family. A class such as
    `MistralBiModel` has code of its own, which would compute something else.
    """
    classes: list[str] = settings.architectures or []
    if not classes or any(name.endswith(GENERATORS) for name in classes):
        return config
    family = type(settings).__name__.removesuffix("Config")
    families = family, family.removesuffix("Text")
    if any(name + BACKBONE in classes for name in families):
        return dataclasses.replace(config, generates=False)
    if any(name + CLASSIFIER in classes for name in families):
        classifier = Classifier(settings.num_labels, settings.get_text_config().pad_token_id)
        return dataclasses.replace(config, generates=False, classifier=classifier)
    raise ValueError(
        f"{classes[0]} is not supported; use a ...ForCausalLM, {family}{CLASSIFIER} or "
        f"{family}{BACKBONE} checkpoint"
    )


def classifier_fields(settings: Any, labels: int) -> dict[str, Any]:
    """Returns the fields of config.json that make a model its family's classifier."""
    family = type(settings).__name__.removesuffix("Config")
    names = [f"LABEL_{label}" for label in range(labels)]
    return {
        "architectures": [family + CLASSIFIER],
        "id2label": dict(enumerate(names)),
        "label2id": {name: label for label, name in enumerate(names)},
    }
