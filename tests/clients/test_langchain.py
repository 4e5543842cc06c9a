"""LangChain, unchanged, through the coordinator."""

import functools
import operator
from typing import Literal

import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from tests.builtin.worker.scripted import ARGUMENTS


class Weather(BaseModel):
    """Get the forecast for a city."""

    city: Literal["Lima", "Oslo", "Pune"]
    days: int = Field(ge=1, le=9)


def chat_model(cluster):
    options = {"api_key": "none", "temperature": 0, "max_tokens": 80, "max_retries": 0}
    return ChatOpenAI(base_url=f"{cluster.url}/v1", model="any", **options)


@pytest.mark.parametrize("stream", [False, True])
def test_bind_tools_runs_a_turn_of_an_agent(scripted, stream):
    model, history = chat_model(scripted).bind_tools([Weather]), [HumanMessage("Will it rain?")]
    asking = (
        functools.reduce(operator.add, model.stream(history)) if stream else model.invoke(history)
    )
    (call,) = asking.tool_calls
    assert (asking.content, call["name"], call["args"]) == ("One moment.", "Weather", ARGUMENTS)
    answer = model.invoke([*history, asking, ToolMessage("Sun", tool_call_id=call["id"])])
    assert (answer.content, answer.tool_calls) == ("It is sunny.", [])


def test_bind_tools_can_force_a_real_model_to_call(smollm):
    model = chat_model(smollm).bind_tools([Weather], tool_choice="any", parallel_tool_calls=False)
    (call,) = model.invoke("What is the weather in Oslo?").tool_calls
    assert Weather(**call["args"]).city == "Oslo"


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_with_structured_output(smollm, method):
    model = chat_model(smollm).with_structured_output(Weather, method=method)
    weather = model.invoke("What is the weather in Oslo?")
    assert weather.city == "Oslo"
    assert list(model.stream("What is the weather in Oslo?"))[-1] == weather
