"""How a job reads its rows. A job file stores these, so that a job resumes as it began.

When a release changes a result, add a field here. Its default is the way of the jobs that exist,
and `NEWEST` has the new way. The format's version stays.
"""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Behaviours:
    """The choices that change a job's results. The defaults are those of formats 1 to 3.

    Attributes:
        keeps_line_ends: A line break in a quoted cell stays CRLF.
        reads_plain_tsv: A quote in a TSV file may be an ordinary character.
        reads_far_timestamps: Spark's timestamps outside the years 1678 to 2262 are right.
        notices_chats_in_text: A prompt's text that spells a conversation needs `--chat-text`.
        separates_text_parts: A newline stands between the text parts of a message.
        reads_whole_messages: A message's `refusal` and a ShareGPT turn's other keys count.
        sanitizes_chats: A tokenizer's `sanitize_control_tokens` applies.
        reads_whole_generation_config: So do the fields beyond the filters and penalties.
        spells_out_unsigned: In a result's `input`, an integer from 2^63 on is text.
        notices_adapter_column: A column named `adapter` needs `--adapter`, or to be called data.
        reads_images: For a model with vision, a column named `image` or `images` joins the chat.
        checks_input_files: A folder or a pattern leaves out other jobs' results, and is refused if
            rows would be dropped or read twice.
        keeps_null_arguments: A call's null argument stays, unless Arrow has padded the messages.
    """

    keeps_line_ends: bool = False
    reads_plain_tsv: bool = False
    reads_far_timestamps: bool = False
    notices_chats_in_text: bool = False
    separates_text_parts: bool = False
    reads_whole_messages: bool = False
    sanitizes_chats: bool = False
    reads_whole_generation_config: bool = False
    spells_out_unsigned: bool = False
    notices_adapter_column: bool = False
    reads_images: bool = False
    checks_input_files: bool = False
    keeps_null_arguments: bool = False


NEWEST = Behaviours(**{field.name: True for field in dataclasses.fields(Behaviours)})
