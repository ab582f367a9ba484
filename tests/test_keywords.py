"""The typed keywords say what their dataclasses do."""

import inspect
import typing

import pytest

import cbjax
from cbjax.keywords import EngineKeywords, SamplingKeywords


@pytest.mark.parametrize(
    ("keywords", "options"),
    [(SamplingKeywords, cbjax.SamplingParams), (EngineKeywords, cbjax.EngineConfig)],
)
def test_keywords_have_their_dataclasses_fields_and_types(keywords, options):
    assert typing.get_type_hints(keywords) == typing.get_type_hints(options)
    assert not keywords.__required_keys__


def test_every_public_call_types_its_keywords():
    calls = [cbjax.generate, *vars(cbjax.Engine).values(), *vars(cbjax.AsyncEngine).values()]
    annotations = [
        parameter.annotation
        for call in filter(inspect.isfunction, calls)
        for parameter in inspect.signature(call).parameters.values()
        if parameter.kind == parameter.VAR_KEYWORD
    ]
    assert set(annotations) == {typing.Unpack[SamplingKeywords], typing.Unpack[EngineKeywords]}
