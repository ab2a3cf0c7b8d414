"""Tool loops as each client's own docs write them. It runs in the clients' environment, which lacks tokenloom.

`agent_clients.py CLIENT MODEL` prints, for each way to use that client, the cities that its tool got and the answer.
The server's address is in the clients' own variables. No setting is changed but those that a client requires.
"""

import asyncio
import gc
import json
import sys
from functools import partial

QUESTION = "Use the weather tool to find out the weather in Oslo, then tell me the temperature."
ASK = {"role": "user", "content": QUESTION}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The weather in a city now.", "parameters": PARAMETERS}
TURNS = range(4)
cities = []


def weather(city: str) -> str:
    """The weather in a city now."""
    cities.append(city)
    return "17 degrees Celsius in Oslo now"


def chat_loop(complete):
    messages = [ASK]
    for _ in TURNS:
        message = complete(messages=messages, tools=[{"type": "function", "function": FUNCTION}]).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


def openai(model):
    from openai import OpenAI

    client = OpenAI(_strict_response_validation=True)

    def responses_loop(respond, **more):
        items = [ASK]
        for _ in TURNS:
            response = respond(model=model, input=items, tools=[{"type": "function", **FUNCTION}], **more)
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                return response.output_text
            items += response.output
            for call in calls:
                result = weather(**json.loads(call.arguments))
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
        return None

    def streamed_response(**request):
        with client.responses.stream(**request) as stream:
            return stream.get_final_response()

    def streamed_chat(**request):
        with client.chat.completions.stream(model=model, **request) as stream:
            return stream.get_final_completion()

    yield "responses", responses_loop(client.responses.create)
    yield "responses, streamed, reasoning", responses_loop(streamed_response, reasoning={"effort": "low"})
    yield "chat", chat_loop(lambda **request: client.chat.completions.create(model=model, **request))
    yield "chat, streamed", chat_loop(streamed_chat)


def anthropic(model):
    from anthropic import Anthropic, beta_tool
    from anthropic.types import Message, RawMessageStreamEvent
    from pydantic import TypeAdapter

    client = Anthropic(_strict_response_validation=True)
    tool = {"name": "weather", "description": FUNCTION["description"], "input_schema": PARAMETERS}
    shared = {"model": model, "max_tokens": 2048, "tools": [tool]}

    def loop(create, **more):
        messages = [ASK]
        for _ in TURNS:
            message = create(**shared, **more, messages=messages)
            Message.model_validate(message.to_dict(), strict=True)
            if message.stop_reason != "tool_use":
                return message.content[-1].text
            calls = [block for block in message.content if block.type == "tool_use"]
            results = [
                {"type": "tool_result", "tool_use_id": each.id, "content": weather(**each.input)} for each in calls
            ]
            messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
        return None

    def streamed(**request):
        with client.messages.stream(**request) as stream:
            return stream.get_final_message()

    thinking = {"type": "enabled", "budget_tokens": 1024}
    yield "messages", loop(client.messages.create)
    yield "messages, streamed, thinking", loop(streamed, thinking=thinking)
    runner = client.beta.messages.tool_runner(**shared | {"tools": [beta_tool(weather)]}, messages=[ASK])
    yield "tool runner", runner.until_done().content[-1].text

    events = [*client.messages.create(**shared, messages=[ASK], thinking=thinking, stream=True)]
    for event in events:
        TypeAdapter(RawMessageStreamEvent).validate_python(event.to_dict(), strict=True)
    count = client.messages.count_tokens(model=model, tools=[tool], messages=[ASK], thinking=thinking).input_tokens
    assert count == events[-2].usage.input_tokens + events[-2].usage.cache_read_input_tokens


def openai_agents(model):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Forecaster", model=model, tools=[function_tool(weather)])

    async def streamed():
        run = Runner.run_streamed(agent, QUESTION)
        async for _ in run.stream_events():
            pass
        return run.final_output

    with asyncio.Runner() as loop:
        yield "responses", loop.run(Runner.run(agent, QUESTION)).final_output
        yield "responses, streamed", loop.run(streamed())


def pydantic_ai(model):
    from pydantic_ai import Agent

    async def streamed(agent):
        async def read(_, events):
            async for _ in events:
                pass

        return (await agent.run(QUESTION, event_stream_handler=read)).output

    with asyncio.Runner() as loop:
        for provider in ("openai", "openai-chat", "anthropic"):
            agent = Agent(f"{provider}:{model}", tools=[weather])
            yield provider, loop.run(agent.run(QUESTION)).output
            yield f"{provider}, streamed", loop.run(streamed(agent))


def litellm(model):
    from litellm import completion, stream_chunk_builder

    def streamed(**request):
        return stream_chunk_builder([*completion(**request, stream=True)])

    for provider in ("openai", "openai/responses", "anthropic"):
        for name, complete in ((provider, completion), (f"{provider}, streamed", streamed)):
            yield name, chat_loop(partial(complete, model=f"{provider}/{model}"))


def langchain(model):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    models = {name: f"{name}:{model}" for name in ("openai", "anthropic")}
    for name, chat in {**models, "responses": ChatOpenAI(model=model, use_responses_api=True)}.items():
        agent = create_agent(chat, tools=[weather])
        yield name, agent.invoke({"messages": [ASK]})["messages"][-1].text
        states = [
            state
            for mode, state in agent.stream({"messages": [ASK]}, stream_mode=["messages", "values"])
            if mode == "values"
        ]
        yield f"{name}, streamed", states[-1]["messages"][-1].text


def stay_on_loopback(event, arguments):
    """Whatever a client's next version adds, it must reach only the test's server."""
    address = arguments[1] if event == "socket.connect" else arguments if event == "socket.getaddrinfo" else None
    if address and address[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise PermissionError(f"a client tried to reach {address[0]!r}")


CLIENTS = {each.__name__: each for each in (openai, openai_agents, pydantic_ai, anthropic, litellm, langchain)}

if __name__ == "__main__":
    gc.disable()  # or it would take a good part of the seconds that these libraries need to import
    sys.addaudithook(stay_on_loopback)
    outcomes = {}
    for way, answer in CLIENTS[sys.argv[1]](sys.argv[2]):
        outcomes[way] = {"cities": [*cities], "answer": answer}
        cities.clear()
    print(json.dumps(outcomes))
    gc.freeze()
