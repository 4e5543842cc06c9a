"""Reasoning, tool calls and grammars, for each format, with a script or chance as the model."""

import functools
import json
import random

import numpy as np
import pytest

from kvrelay.builtin.openai.replies import Delta
from kvrelay.builtin.openai.requests import ChatRequest, CompletionRequest, parse_request
from kvrelay.builtin.text.outputs import MAX_REFERENCE_DEPTH, Outputs
from kvrelay.builtin.text.transcript import Transcript
from kvrelay.core.errors import BadRequest
from kvrelay.core.sampling import SampledToken, SamplingParams
from tests.builtin.worker.vocabularies import byte_fallback, byte_level, load

EOS = 256
THINK, TOOL_CALL = ["<think>", "</think>"], ["<tool_call>", "</tool_call>"]
HARMONY = [f"<|{name}|>" for name in ("start", "end", "channel", "message", "constrain", "call")]
SHIPPED = {
    "start_anchor": "<s>",
    "fields": {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": {
            "open_pattern": r"<do>(?P<name>\w+)\n",
            "close": "</do>",
            "content": "kv-lines",
            "repeats": True,
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}
# Only the parts of each family's template that tell its format.
MODELS = {
    "unknown": {"chat_template": "{{ messages }}"},
    "hermes": {"chat_template": '<tool_call>"arguments"</think>', "added": THINK + TOOL_CALL},
    "hermes as text": {"chat_template": '<tool_call>"arguments"</think>'},
    "xml": {"chat_template": "<tool_call><function=<parameter=", "added": TOOL_CALL},
    "glm": {"chat_template": "<tool_call><arg_key>arguments"},
    "llama": {"chat_template": '<|start_header_id|>"parameters": ', "special": ["<|python_tag|>"]},
    "mistral": {"chat_template": "[TOOL_CALLS][ARGS]", "special": ["[TOOL_CALLS]", "[ARGS]"]},
    "mistral list": {"chat_template": "[TOOL_CALLS]", "special": ["[TOOL_CALLS]"]},
    "harmony": {"chat_template": "", "special": HARMONY},
    "shipped": {"response_template": SHIPPED, "special": ["<muse>", "</muse>", "<do>", "</do>"]},
}
# Text that would end a careless parser's call, or begin another.
TRAPS = ["Oslo", '}</tool_call><tool_call>{"name": "x"', "<think>é</think>"]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": TRAPS},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
PARAMETERS = {key: SCHEMA[key] for key in ("properties", "required")}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
OSLO = ("weather", {"city": "Oslo", "days": 2})
ARGUMENTS = json.dumps(OSLO[1])


@functools.cache
def model(name):
    backend = byte_fallback() if name.startswith("mistral") else byte_level()
    tokenizer, library = load(backend, **MODELS[name])
    return Outputs(tokenizer, len(library) + 3, [EOS]), tokenizer


class Choice:
    def __init__(self, name, prompt="<s>", max_tokens=9999, **fields):
        outputs, self.tokenizer = model(name)
        body = json.dumps({"messages": [{"role": "user"}], **fields}).encode()
        request = parse_request(body, ChatRequest)
        tokens = self.tokenizer.encode_text(prompt)
        self.output = outputs.of(request, tokens)
        params = SamplingParams(
            max_tokens=max_tokens, stop_token_ids=(EOS, *self.output.end_tokens)
        )
        self.transcript = Transcript(self.tokenizer, tokens, params, self.output)

    def says(self, text, resume=0):
        tokens, deltas = [*self.tokenizer.encode_text(text), EOS], []
        self.transcript.replay(tokens[:resume])
        for token in tokens[resume:]:
            if not self.transcript.finish_reason:
                deltas.append(self.transcript.push(SampledToken(token)))
        return deltas

    def rambles(self, seed, start=""):
        """Random tokens of those allowed, with a liking for markers and for ends."""
        rng, tokens, deltas = random.Random(seed), [], []
        script = self.tokenizer.encode_text(start) if start else []
        while not self.transcript.finish_reason:
            mask = np.frombuffer(self.output.constraint.allowed(tokens, 0), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            assert not self.output.constraint.error
            ends = {EOS, *self.tokenizer.added_tokens.values()}.intersection(allowed)
            token = rng.choice(sorted(ends) if ends and rng.random() < 0.3 else allowed)
            tokens.append(script.pop(0) if script else token)
            deltas.append(self.transcript.push(SampledToken(tokens[-1])))
        return Delta.joined(deltas)


def calls_of(delta):
    return [(call.function.name, json.loads(call.function.arguments)) for call in delta.tool_calls]


def obeys(value):
    return list(value) == ["city", "days"] and value["city"] in TRAPS and 1 <= value["days"] <= 9


def is_valid_call(name, arguments):
    return obeys(arguments) if name == "weather" else (name, arguments) == ("now", {})


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def chain_of_references(length):
    links = {
        str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


ANALYSIS = "<|channel|>analysis<|message|>Greet.<|end|><|start|>assistant"
TWO_CALLS = f"<think>\nHm.\n</think>\n\nOne moment.\n{hermes(*OSLO)}\n{hermes('now', {})}\n"
MESSAGES = [
    ("hermes", " Plain, a < b. \n", " Plain, a < b. \n", "", []),
    ("hermes", "Write <think> so.", "Write <think> so.", "", []),
    ("hermes", "<think>\nNot done", "", "Not done", []),
    ("hermes", TWO_CALLS, "One moment.", "Hm.", [OSLO, ("now", {})]),
    ("hermes as text", TWO_CALLS, "One moment.", "Hm.", [OSLO, ("now", {})]),
    ("hermes", hermes("now", {"a": "\ud800"}), "", "", [("now", {"a": "\ud800"})]),
    (
        "hermes",
        f"<tool_call>{{oops</tool_call>{hermes(*OSLO)}",
        "<tool_call>{oops</tool_call>",
        "",
        [OSLO],
    ),
    ("hermes", '<tool_call>{"name": "cut', '<tool_call>{"name": "cut', "", []),
    ("hermes", "<tool_call>[1]</tool_call>", "<tool_call>[1]</tool_call>", "", []),
    (
        "xml",
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        "",
        "",
        [OSLO],
    ),
    ("llama", f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}', "", "", [OSLO]),
    ("llama", '{"name": "Bob"}', '{"name": "Bob"}', "", []),
    (
        "mistral",
        f"So.[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}",
        "So.",
        "",
        [OSLO, ("now", {})],
    ),
    (
        "mistral list",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGUMENTS}}}]',
        "",
        "",
        [OSLO],
    ),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Hello", "Hello", "Greet.", []),
    ("harmony", f"{ANALYSIS}<|channel|>fin", "", "Greet.", []),
    (
        "harmony",
        f"{ANALYSIS}<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
        f"{ARGUMENTS}<|call|>x",
        "Looking.",
        "Greet.",
        [OSLO],
    ),
    (
        "harmony",
        f"{ANALYSIS} to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}",
        "",
        "Greet.",
        [OSLO],
    ),
    ("shipped", "<muse>Hm.</muse>So.<do>weather\ncity: Oslo\ndays: 2</do>", "So.", "Hm.", [OSLO]),
]


@pytest.mark.parametrize(("name", "text", "content", "reasoning", "calls"), MESSAGES)
def test_a_message_is_split_into_its_parts(name, text, content, reasoning, calls):
    whole = Delta.joined(Choice(name, tools=TOOLS).says(text))
    assert (whole.text, whole.reasoning, calls_of(whole)) == (content, reasoning, calls)
    assert whole.finish_reason == ("tool_calls" if calls else "stop")


def test_a_message_resumes_at_any_token():
    def parts(deltas):
        return [(d.text, d.reasoning, calls_of(d), [c.index for c in d.tool_calls]) for d in deltas]

    whole = parts(Choice("hermes", tools=TOOLS).says(TWO_CALLS))
    for cut in range(0, len(whole), 3):
        assert parts(Choice("hermes", tools=TOOLS).says(TWO_CALLS, cut)) == whole[cut:]


@pytest.mark.parametrize(
    ("prompt", "fields", "content", "reasoning"),
    [
        ("<think>\n", {}, "b", "a"),
        ("<think>\n\n</think>\n\n", {}, " a</think>b", ""),
        ("a user's <think> tag<s>", {}, " a</think>b", ""),
        ("<think>Well,", {"continue_final_message": True}, "b", " a"),
    ],
)
def test_the_prompt_can_begin_or_end_the_reasoning(prompt, fields, content, reasoning):
    whole = Delta.joined(Choice("hermes", prompt, **fields).says(" a</think>b"))
    assert (whole.text, whole.reasoning) == (content, reasoning)


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_a_call_is_content_unless_tools_are_offered(fields):
    assert Delta.joined(Choice("hermes", **fields).says(hermes(*OSLO))).text == hermes(*OSLO)


def test_without_parallel_calls_only_the_first_counts():
    choice = Choice("hermes", tools=TOOLS, parallel_tool_calls=False)
    assert calls_of(Delta.joined(choice.says(TWO_CALLS))) == [OSLO]


@pytest.mark.parametrize(("skip", "text"), [(None, "ab"), (False, "a<s>b")])
def test_special_tokens_can_be_shown(skip, text):
    assert Delta.joined(Choice("unknown", skip_special_tokens=skip).says("a<s>b")).text == text


CONSTRAINED = [name for name in MODELS if name != "hermes as text"]


@pytest.mark.parametrize("name", CONSTRAINED)
def test_any_choice_of_tokens_obeys_a_response_format(name):
    for seed in range(6):
        whole = Choice(name, response_format=FORMAT).rambles(seed)
        assert obeys(json.loads(whole.text))
        assert whole.finish_reason == "stop"


@pytest.mark.parametrize("name", CONSTRAINED)
def test_any_choice_of_tokens_makes_the_calls_that_are_required(name):
    for seed in range(6):
        whole = Choice(name, tools=TOOLS, tool_choice="required").rambles(seed)
        assert (whole.text, whole.finish_reason) == ("", "tool_calls")
        assert all(is_valid_call(*call) for call in calls_of(whole))
        named = {"type": "function", "function": {"name": "weather"}}
        ((called, arguments),) = calls_of(
            Choice(name, tools=TOOLS, tool_choice=named).rambles(seed)
        )
        assert (called, obeys(arguments)) == ("weather", True)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("hermes", "Well <tool_call>"),
        ("hermes as text", 'Well <tool_call>\n{"name": "'),
        ("harmony", "<|channel|>commentary"),
    ],
)
def test_a_strict_tool_is_held_to_its_schema_once_the_model_calls_it(name, start):
    for seed in range(4):
        calls = calls_of(Choice(name, tools=STRICT).rambles(seed, start))
        assert calls
        assert all(is_valid_call(*call) for call in calls)
    text = "<|channel|>final<|message|>No.</s>" if name == "harmony" else "No.</s>"
    assert Choice(name, tools=STRICT).rambles(0, text).text == "No."


def test_the_longest_chain_of_references_that_is_allowed_compiles():
    schema = chain_of_references(MAX_REFERENCE_DEPTH // 4 - 1)
    choice = Choice("unknown", response_format=FORMAT | {"json_schema": {"schema": schema}})
    assert choice.rambles(0, "[[]]").text == "[[]]"


@pytest.mark.parametrize("value", [b"1e999", b'"\xff"'])
def test_a_schema_that_cannot_be_decoded_is_a_bad_request(value):
    body = b'{"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": %b}}}}'
    request = parse_request(body % value, CompletionRequest)
    with pytest.raises(BadRequest, match="response_format"):
        model("unknown")[0].of(request, [1])


def test_tools_beside_a_response_format_give_one_or_the_other():
    answers = [Choice("hermes", tools=STRICT, response_format=FORMAT).rambles(s) for s in range(12)]
    assert {answer.finish_reason for answer in answers} == {"stop", "tool_calls"}
    assert all(obeys(json.loads(answer.text)) for answer in answers if not answer.tool_calls)


@pytest.mark.parametrize("name", ["hermes", "hermes as text"])
def test_a_model_finishes_its_reasoning_before_a_response_format_holds(name):
    whole = Choice(name, "<think>\n", response_format=FORMAT).rambles(0, "Hm.</think>")
    assert (whole.reasoning, obeys(json.loads(whole.text))) == ("Hm.", True)


@pytest.mark.parametrize(
    ("name", "fields", "named"),
    [
        ("unknown", {"tools": TOOLS}, "tools.*unknown"),
        ("glm", {"tools": TOOLS}, "tools.*unknown"),
        ("shipped", {"tools": STRICT}, "tools.*unknown"),
        ("unknown", {"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ("unknown", {"response_format": FORMAT, "continue_final_message": True}, "continue"),
        *(
            ("unknown", {"response_format": FORMAT | {"json_schema": {"schema": schema}}}, named)
            for schema, named in [
                (chain_of_references(5000), r"too many \$ref"),
                ([], "must be a JSON schema"),
                ({"type": "colour"}, "response_format cannot be enforced.*colour"),
                ({"type": "array", "uniqueItems": True}, "uniqueItems"),
                ({"$ref": "other.json"}, "response_format cannot be enforced"),
                ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be enforced"),
            ]
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, fields, named):
    with pytest.raises(BadRequest, match=named):
        Choice(name, **fields)
