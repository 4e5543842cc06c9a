"""Writes what a message may be as a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from kvrelay.builtin.openai.chat import Json
from kvrelay.builtin.text.formats import HERMES_SPELLING, OutputFormat

Thinking = Literal["possible", "begun", "over"]  # as the prompt leaves it

# With whitespace left free, a model can write nothing else until `max_tokens`.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# The model splits fixed text into tokens as it likes. Forcing would tokenize it anew at each step.
_OPTIONS = '%llguidance {"no_forcing": true}'


@dataclass
class Rules:
    """What a request allows. Content and calls are alternatives, and one at least is allowed."""

    content: Json | Literal["any"] | None  # a JSON schema, free text, or none
    functions: dict[str, Json] = field(default_factory=dict)  # the schemas of their arguments
    parallel: bool = True


class GrammarWriter:
    def __init__(self, output: OutputFormat, markers: Mapping[str, int]) -> None:
        """It writes one grammar. `markers` has the tokens that this must name by their ids."""
        self._output = output
        self._markers = markers
        names = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
        self._split = re.compile(f"({names or '(?!)'})").split
        self._lines = [r"TEXT: /(.|\n)*/", r"GAP: /\n{1,2}/"]

    def write(self, rules: Rules, thinking: Thinking) -> str:
        header, answers = self._literal(self._output.before_content), []
        if rules.content is not None:
            body = "TEXT" if rules.content == "any" else self._json(rules.content)
            answers.append(f"{header} {body}")
        if rules.functions:
            answers.append(self._calls(rules))
        start = f"start: {self._reasoning(thinking)} ({' | '.join(answers)})"
        return "\n".join([_OPTIONS, start, *self._lines])

    def _reasoning(self, thinking: Thinking) -> str:
        if not (marks := self._output.reasoning) or thinking == "over":
            return ""
        rest = f"{self._text_until(marks.close)} {self._literal(marks.then) or 'GAP?'}"
        return rest if thinking == "begun" else f"({self._literal(marks.open)} {rest})?"

    def _calls(self, rules: Rules) -> str:
        spelling = self._output.spelling or HERMES_SPELLING
        functions = (
            f"{self._literal(name + spelling.before_arguments)} {self._json(schema)}"
            for name, schema in rules.functions.items()
        )
        call = self._rule(f"({' | '.join(functions)}) {self._literal(spelling.after)}")
        after_text = rules.content == "any" and not self._output.before_content
        calls = (
            f"{(self._text_until if after_text else self._literal)(spelling.before_name)} {call}"
        )
        if rules.parallel and spelling.separator is not None:
            calls += f" ({self._literal(spelling.separator + spelling.before_name)} {call})*"
        return calls

    def _text_until(self, end: str) -> str:
        if len(self._split(end)) > 1:  # free text never holds a marker
            return f"TEXT {self._literal(end)}"
        return self._rule(f"TEXT {self._literal(end)}", "[lazy]")

    def _literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._markers[part]}]>" if part in self._markers else _quoted(part)
            for part in self._split(text)
            if part
        )

    def _json(self, schema: Json) -> str:
        return self._rule("%json " + _quoted(schema | {"x-guidance": _LAYOUT}))

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
