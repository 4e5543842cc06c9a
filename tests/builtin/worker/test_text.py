import sys
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.builtin.text.detokenizer import Detokenizer, StopScanner
from tests.builtin.worker.vocabularies import FAMILIES, tokenizer_of

BROKEN = "\N{REPLACEMENT CHARACTER}"
TEXT = st.lists(
    st.sampled_from([*"ab é世🙂.'\n", BROKEN, "  ", " big", "world", "n't", "</s>", "<s>"]),
    max_size=8,
).map("".join)


def detokenize(tokenizer, prompt, tokens, skip_special_tokens=True):
    hidden = tokenizer.special_ids if skip_special_tokens else ()
    detokenizer = Detokenizer(tokenizer, prompt, hidden)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def split(whole, cuts):
    edges = sorted({0, len(whole), *(cut % (len(whole) + 1) for cut in cuts)})
    return [whole[a:b] for a, b in pairwise(edges)]


CUTS = st.lists(st.integers(0, 99), max_size=40)


@pytest.mark.parametrize("family", FAMILIES)
@given(TEXT, TEXT, st.booleans())
def test_streamed_text_is_what_decode_adds_to_the_prompt(family, before, after, skip):
    tokenizer, library = tokenizer_of(family)
    prompt, output = (library.encode(text, add_special_tokens=False) for text in (before, after))
    head, whole = (
        library.decode(tokens, skip_special_tokens=skip) for tokens in (prompt, prompt + output)
    )
    assert head + "".join(detokenize(tokenizer, prompt, output, skip)) == whole


@pytest.mark.hub
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
@given(st.lists(st.integers(0, 32_000), max_size=12), st.text("a 世\n", max_size=3))
def test_any_tokens_of_a_real_vocabulary_stream_as_they_decode(model, output, before):
    tokenizer, library = tokenizer_of(model)
    prompt, decode = library.encode(before), library.backend_tokenizer.decode
    assert decode(prompt) + "".join(detokenize(tokenizer, prompt, output)) == decode(
        prompt + output
    )


@given(st.binary(max_size=24))
def test_any_bytes_decode_as_they_would_all_at_once(data):
    tokenizer, library = tokenizer_of("byte_level")
    assert "".join(detokenize(tokenizer, [], data)) == library.decode(list(data))


def test_a_character_comes_out_with_its_last_byte():
    tokenizer, library = tokenizer_of("byte_fallback")
    tokens = library.convert_tokens_to_ids(["▁big", "<0xC3>", "</s>", "<0xA9>", "▁big"])
    assert detokenize(tokenizer, tokens[:1], tokens) == [" big", "", "", "é", " big", ""]


def test_stray_bytes_of_a_byte_fallback_spoil_no_character_before_them():
    tokenizer, _ = tokenizer_of("byte_fallback")
    assert "".join(detokenize(tokenizer, [], "世界".encode()[:-1])) == "世" + 2 * BROKEN


def test_half_a_character_in_the_prompt_stays_out_of_the_answer():
    tokenizer, _ = tokenizer_of("byte_level")
    assert "".join(detokenize(tokenizer, b"a\xf0\x9f", b"\x99\x82b")) == 2 * BROKEN + "b"


@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
@pytest.mark.parametrize("run", [[0xFF], [0xE4], BROKEN.encode(), [256], [9999], b" "], ids=repr)
def test_a_run_of_tokens_without_text_is_not_decoded_again_and_again(family, run, monkeypatch):
    tokenizer, _ = tokenizer_of(family)
    spell, lengths = tokenizer.spell, []
    monkeypatch.setattr(tokenizer, "spell", lambda ids: lengths.append(len(ids)) or spell(ids))
    assert "".join(detokenize(tokenizer, b"a", [*run * 300, *b"b"])).endswith("b")
    assert max(lengths) == 2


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


def test_overlapping_stop_strings_take_few_steps_for_each_character():
    stops, steps = ["a" * (600 + i) + "b" + "a" * 390 for i in range(32)], []
    scanner = StopScanner(stops)
    sys.setprofile(lambda *_: steps.append(None))
    try:
        sent = "".join(scanner.push(character) for character in "a" * 700 + "c" + "a" * 299)
    finally:
        sys.setprofile(None)
    assert sent == "a" * 700 + "c"
    assert len(steps) / 1000 < 10 * len(stops)
