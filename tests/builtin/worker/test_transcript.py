from hypothesis import given
from hypothesis import strategies as st

from kvrelay.builtin.text.outputs import Output
from kvrelay.builtin.text.transcript import Transcript
from kvrelay.core.sampling import SampledToken, SamplingParams
from tests.builtin.worker.vocabularies import tokenizer_of

END = ord("$")


def run(output, delivered=0, **params):
    params = SamplingParams(**{"max_tokens": len(output), **params}, stop_token_ids=(END,))
    tokenizer, plain = tokenizer_of("byte_level")[0], Output(frozenset())
    transcript = Transcript(tokenizer, list(b"prompt"), params, plain)
    transcript.replay(list(output[:delivered]))
    texts = []
    for token in output[delivered:]:
        if not transcript.finish_reason:
            texts.append(transcript.push(SampledToken(token)).text)
    return texts, transcript.finish_reason


def test_an_end_token_has_no_text_and_releases_what_was_held_back():
    assert run(b"ab$c", stop=("bc",)) == (["a", "", "b"], "stop")


def test_the_last_token_releases_half_a_stop_and_half_a_character():
    assert run(b"a\xc3", stop=("ab",)) == (["", "a\N{REPLACEMENT CHARACTER}"], "length")


def test_a_stop_in_the_last_token_is_a_stop():
    assert run(b"xab", stop=("ab",)) == (["x", "", ""], "stop")


def test_stop_strings_count_only_after_min_tokens():
    assert run(b"a.b.c", stop=(".",), min_tokens=2) == (["a", ".", "b", ""], "stop")


@given(st.lists(st.sampled_from("abé€$".encode()), min_size=1, max_size=12), st.data())
def test_a_replay_carries_on_exactly_where_it_was_cut(output, data):
    params = {"stop": ("aba", "é€"), "min_tokens": data.draw(st.integers(0, 2))}
    texts, reason = run(output, **params)
    cut = data.draw(st.integers(0, len(texts)))
    assert run(output, cut, **params) == (texts[cut:], reason)
