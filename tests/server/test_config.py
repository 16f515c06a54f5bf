"""`coordinator.toml`."""

from pathlib import Path

import pytest

from benchfleet import BadInput
from benchfleet.server.config import FILE, read_settings
from benchfleet.server.scheduling.settings import Settings
from helpers import raises


def read(text):
    Path(FILE).write_text(text)
    return read_settings(Path())


def test_every_key_is_optional_and_times_have_units():
    assert read_settings(Path()) == read("") == Settings()
    assert read('lease = "2m"\nattempts = 5\nblob_gib = 1') == Settings(lease_s=120, attempts=5, blob_gib=1)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("atempts = 2", "unknown_name"),
        ('lease_s = "1m"', "unknown_name"),
        ("attempts = 0", "invalid_value"),
        ("attempts = 2.0", "invalid_value"),
        ("attempts = true", "invalid_value"),
        ('attempts = "2"', "invalid_value"),
        ("attempts = 9223372036854775808", "invalid_value"),
        ("blob_gib = -1", "invalid_value"),
        ("blob_gib = inf", "invalid_value"),
        ("blob_gib = nan", "invalid_value"),
        ("blob_gib = true", "invalid_value"),
        ("lease = 30", "invalid_value"),
        ('heartbeat = "0"', "invalid_value"),
        ('lease = "7s"', "conflict"),
    ],
)
def test_a_mistake_names_its_file_and_key(text, code):
    with raises(code, BadInput) as caught:
        read(text)
    assert str(caught.value).startswith(f"{FILE}: ")
    assert text.split()[0] in str(caught.value)
