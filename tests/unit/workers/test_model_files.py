"""Parsing of a model's JSON files when they have unusual or invalid content."""

import pytest

from tokenbus.workers.dispatch.tokenizer_files import parse_eos_ids
from tokenbus.workers.preprocess.template import load_template


@pytest.mark.parametrize("eos_json", [b"2", b'"2"', b"2.0", b'[2, "2"]'])
def test_eos_token_id_is_parsed_as_int_from_number_string_or_list(eos_json):
    (eos_id,) = parse_eos_ids({"generation_config.json": b'{"eos_token_id": %b}' % eos_json})
    assert (eos_id, type(eos_id)) == (2, int)


@pytest.mark.parametrize(
    ("parse_files", "file_name", "content"),
    [
        (parse_eos_ids, "generation_config.json", b'{"eos_token_id": "</s>"}'),
        (parse_eos_ids, "config.json", b""),
        (load_template, "tokenizer_config.json", b'{"eos_token": "</s>",}'),
    ],
)
def test_error_names_the_file_when_model_file_is_invalid(parse_files, file_name, content):
    with pytest.raises(ValueError, match=f"its {file_name} is not valid"):
        parse_files({file_name: content})
