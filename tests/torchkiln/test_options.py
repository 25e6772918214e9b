import pytest

from torchkiln import TorchKilnError
from torchkiln._schemas.options import RunOptions, parse_options


@pytest.mark.parametrize(
    "text", [None, "", " \n", "{}", b"\xef\xbb\xbf{}", "\ufeff{}", "{}".encode("utf-16")]
)
def test_nothing_gives_the_defaults(text):
    assert parse_options(text) == RunOptions()


def test_an_unknown_option_is_answered_with_the_known_ones():
    with pytest.raises(TorchKilnError, match=r"'thread' .did you mean 'threads'") as caught:
        parse_options('{"thread": 2}')
    assert all(name in caught.value.message for name in RunOptions.model_fields)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{threads: 1}", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        (b"\xff\xff\xff", "not valid JSON"),
        ("[1]", "must be a JSON object"),
        ('{"threads": 0}', "threads.*got 0"),
        ('{"rtol": NaN}', "rtol.*finite"),
        ('{"pipeline": "fast"}', "'tuned', 'reference' or MLIR passes.*'fast'"),
        ('{"name": "\\ud800"}', "name"),
        ('{"input_specs": [{"shape": [-1]}]}', "input_specs.0.shape.0"),
        ('{"input_specs": [{"shape": [1], "type": "int64"}]}', "'type'.*shape, dtype, low, high"),
        ('{"input_specs": [{"shape": [1], "low": 3, "high": 2}]}', "low .3. is above high .2."),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_option_is_named(text, said):
    with pytest.raises(TorchKilnError, match=said) as caught:
        parse_options(text)
    assert caught.value.code == "invalid_options"
    assert caught.value.message.isprintable()
