from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from kvrelay.worker.text import Detokenizer, StopScanner


def detokenize(decode, prompt, tokens):
    detokenizer = Detokenizer(decode, prompt)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def byte_level(vocabulary):
    return lambda ids: b"".join(vocabulary[i] for i in ids).decode(errors="replace")


def split(whole, cuts):
    edges = sorted({0, len(whole), *(cut % (len(whole) + 1) for cut in cuts)})
    return [whole[a:b] for a, b in pairwise(edges)]


CUTS = st.lists(st.integers(0, 99), max_size=40)


@given(st.text("aé 世🙂", max_size=20), CUTS)
def test_characters_split_over_tokens_come_out_whole(text, cuts):
    vocabulary = split(text.encode(), cuts)
    pieces = detokenize(byte_level(vocabulary), [], range(len(vocabulary)))
    assert "".join(pieces) == text
    assert pieces[-1] == ""


@given(st.binary(max_size=24), CUTS)
def test_any_bytes_decode_as_they_would_all_at_once(data, cuts):
    vocabulary = split(data, cuts)
    pieces = detokenize(byte_level(vocabulary), [], range(len(vocabulary)))
    assert "".join(pieces) == data.decode(errors="replace")


def test_a_long_run_of_skipped_tokens_is_not_decoded_again_and_again():
    decode, lengths = byte_level([b"a", b"", b"b"]), []

    def counting(ids):
        lengths.append(len(ids))
        return decode(ids)

    assert "".join(detokenize(counting, [0], [0, *[1] * 1000, 2])) == "ab"
    assert max(lengths) < 50


def test_half_a_character_in_the_prompt_stays_out_of_the_answer():
    decode = byte_level([b"a\xf0\x9f", b"\x99\x82", b"b"])
    assert "".join(detokenize(decode, [0], [1, 2])) == decode([1, 2])


@pytest.mark.parametrize(
    ("tokens", "pieces"),
    [
        (["▁big", "▁world"], [" big", " world", ""]),
        (["</s>"] * 6 + ["▁world"], [""] * 6 + [" world", ""]),
        (["<0xC3>", "<0xA9>", "<0xC3>", "<0xA9>", "▁a"], ["", "é", "", "é", " a", ""]),
    ],
)
def test_sentencepiece_keeps_its_spaces_and_byte_fallback(tokens, pieces):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])

    def decode(words):
        text = [word for word in words if word != "</s>"]
        return decoder.decode(text) if text else ""

    assert detokenize(decode, ["▁Hello"], tokens) == pieces


@given(st.text("abc", max_size=24), st.lists(st.text("abc", min_size=1, max_size=5)), CUTS)
def test_a_stop_string_cuts_at_the_same_place_however_the_text_is_split(text, stops, cuts):
    expected, stopped = text, False
    for end in range(len(text) + 1):
        if found := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected, stopped = text[: end - max(found)], True
            break

    scanner, sent = StopScanner(stops), ""
    for piece in split(text, cuts):
        sent += scanner.push(piece)
        if scanner.stopped:
            break
    assert (sent + scanner.flush(), scanner.stopped) == (expected, stopped)


def test_only_what_may_become_a_stop_string_is_held_back():
    scanner = StopScanner(["END"])
    assert [scanner.push(text) for text in ["an E", "N", "d, EE"]] == ["an ", "", "ENd, E"]
