"""A job's input as the job reads it, without a model."""

from cbjax.jobs.entries import Columns, Entry
from cbjax.jobs.inputs import input_files, read_records


def entries(path, encoding="utf-8", **flags):
    columns = Columns(**flags)
    return [
        Entry.parse(record, columns)
        for file in input_files(path, encoding)
        for _, record in read_records(file, encoding, columns.prompt_names)
    ]


def rows_in(path, **flags):
    return [entry.carried for entry in entries(path, **flags)]
