"""One task with two tools, as each client library runs it. Each returns the final answer.

The second tool needs the first one's result. Allowed several calls at once, a small model makes
that result up.
"""

import asyncio
import json

QUESTION = (
    "Find the harbour of the ship Aurora. Then get the time of high tide in that harbour, and "
    "tell me that time."
)
KEY = "sesame"


def tools_for(calls):
    def find_harbour(ship: str) -> str:
        """Find the harbour in which a ship lies."""
        calls.append(("find_harbour", ship))
        return "Cork"

    def high_tide(harbour: str) -> str:
        """Get today's time of high tide in a harbour."""
        calls.append(("high_tide", harbour))
        return "14:35"

    return {tool.__name__: tool for tool in (find_harbour, high_tide)}


def _schema(tool):
    key = next(iter(tool.__annotations__))
    return {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}


def openai_chat(url, tools, stream):
    import openai
    from openai.types.chat import ChatCompletionChunk

    chats = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0).chat.completions
    listed = [
        {
            "type": "function",
            "function": {"name": n, "description": t.__doc__, "parameters": _schema(t)},
        }
        for n, t in tools.items()
    ]
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(6):
        given = {"model": "m", "messages": messages, "tools": listed, "temperature": 0}
        given["parallel_tool_calls"] = False
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in chats.create(**given, stream=True):
                state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
        said = (
            (state.get_final_completion() if stream else chats.create(**given)).choices[0].message
        )
        if not said.tool_calls:
            return said.content
        messages.append(said)
        for call in said.tool_calls:
            result = tools[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


def anthropic_messages(url, tools, stream):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0)
    runner = client.beta.messages.tool_runner(
        model="m",
        max_tokens=1000,
        max_iterations=6,
        messages=[{"role": "user", "content": QUESTION}],
        tools=list(map(anthropic.beta_tool, tools.values())),
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        extra_body={"temperature": 0},
        stream=stream,
    )
    return runner.until_done().content[-1].text


def openai_agents(url, tools, stream):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
    agent = agents.Agent(
        "harbour master",
        instructions="Use the tools, one after the other.",
        model=agents.OpenAIResponsesModel("m", client),
        model_settings=agents.ModelSettings(temperature=0, parallel_tool_calls=False),
        tools=list(map(agents.function_tool, tools.values())),
    )

    async def run():
        if not stream:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION, auto_previous_response_id=True)
        async for _ in result.stream_events():
            pass
        return result

    return asyncio.run(run()).final_output


def pydantic_ai(url, tools, stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def listen(_, events):
        async for _ in events:
            pass

    model = OpenAIResponsesModel("m", provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))
    agent = Agent(
        model,
        tools=list(tools.values()),
        model_settings={"temperature": 0, "parallel_tool_calls": False},
    )
    return asyncio.run(agent.run(QUESTION, event_stream_handler=listen if stream else None)).output


CLIENTS = [openai_chat, anthropic_messages, openai_agents, pydantic_ai]
