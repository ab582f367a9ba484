"""A job's input as the job reads it, without a model."""

from cbjax.jobs.entries import Columns, Entry
from cbjax.jobs.inputs import input_files, read_input


def entries(path, encoding="utf-8", **flags):
    columns = Columns(**flags)
    records = read_input(path, input_files(path, encoding), encoding, columns.prompt_names)
    return [Entry.parse(record, columns) for _, record in records]


def rows_in(path, **flags):
    return [entry.carried for entry in entries(path, **flags)]
