import pytest

from fedloom import InputError
from fedloom.core.text import decode

ASCII = "1,2,3\n" * 200_000
TEXTS = ["", "a,b\n1,2\n", "There is a \u00a0€1 fee\n", "ÄÖÜ,é\n", "x,y\n5 €,°C\nµg,±\n", "a:\n\u00a0\u00a0b: 1\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_short_texts_are_decoded_as_they_were_saved(encoding):
    assert [decode(text.encode(encoding), "a.txt") for text in TEXTS] == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(encoding):
    assert decode(f"{ASCII}Köln\n".encode(encoding), "a.txt").endswith("Köln\n")


@pytest.mark.parametrize("raw", [f"Köln\n{ASCII}".encode() + "Köln\n".encode("cp1252"), bytes(range(256))], ids=len)
def test_a_file_that_leaves_its_encoding_or_has_none_is_refused(raw):
    with pytest.raises(InputError, match=r"a\.txt is not text .* mixes them"):
        decode(raw, "a.txt")
