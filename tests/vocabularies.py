"""Two small tokenizers, one of each kind that models use. Both can split any character."""

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from cbjax.utils.transformers_import import import_transformers

SPECIAL = ["<unk>", "<s>", "</s>"]
BOS, EOS = 1, 2
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[bot]{% if enable_thinking %}hm{% endif %}{% endif %}"
)
HERMES = "<tool_call>{{ c.function | tojson }}</tool_call>"


def byte_level():
    """As Llama 3, Qwen and SmolLM2 have. Its one merge is a space and an emoji's first byte."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġð"]
    backend = tokenizers.Tokenizer(models.BPE(numbered(pieces), [("Ġ", "ð")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return wrap(backend)


def sentencepiece():
    """As Llama 2 has: it falls back to bytes, and drops the first space when it decodes."""
    pieces = [*SPECIAL, *(f"<0x{i:02X}>" for i in range(256)), "▁", *"abcdefgh", "▁a"]
    backend = tokenizers.Tokenizer(models.BPE(numbered(pieces), [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return wrap(backend)


def tokenizer_that_calls(call=HERMES, special=("<think>", "</think>", "<tool_call>", "<pad>")):
    """Its template writes each call `c` as given. It opens the reasoning if asked to `think`."""
    tokenizer = byte_level()
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    tokenizer.chat_template = (
        "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% if think %}<think> {% endif %}{% endif %}"
    )
    return tokenizer


def numbered(pieces):
    return {piece: i for i, piece in enumerate(pieces)}


def wrap(backend):
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )
