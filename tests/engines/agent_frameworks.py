"""Tool loops in real agent frameworks, which run in an environment of their own.

Usage: python agent_frameworks.py URL KEY. Each run gets only a base URL and a key, through its
SDK's variables, and has a session to itself. The answers are printed as one JSON object.
"""

import asyncio
import json
import os
import sys
import tempfile

os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "PYDANTIC_AI_NO_BANNER": "1",
    "INSPECT_DISPLAY": "none",
    "DO_NOT_TRACK": "1",
}
QUESTION, INSTRUCTIONS = "What is the weather in Paris and Köln?", "Be brief."
GPT, CLAUDE = "gpt-5", "claude-sonnet-4-5"
TOO_LONG = "Q" * 70_000
LIMIT = {"max_tokens": 4000}  # Anthropic's SDK insists on a stream for the frameworks' defaults


def get_weather(city: str) -> str:
    """Gives the weather.

    Args:
        city: The name of a city.
    """
    return {"Paris": "21 degrees", "Köln": "17 degrees"}[city]


async def agents_sdk(route, stream):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    agent = Agent("weather", instructions=INSTRUCTIONS, tools=[function_tool(get_weather)])
    config = RunConfig(model_provider=OpenAIProvider(use_responses=route == "responses"))
    if not stream:
        return (await Runner.run(agent, QUESTION, run_config=config)).final_output
    result = Runner.run_streamed(agent, QUESTION, run_config=config)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_ai(route, stream):
    from pydantic_ai import Agent

    model = {"responses": f"openai:{GPT}", "chat": f"openai-chat:{GPT}"}.get(route)
    agent = Agent(model or f"anthropic:{CLAUDE}", instructions=INSTRUCTIONS, tools=[get_weather])
    if not stream:
        return (await agent.run(QUESTION, model_settings=LIMIT)).output
    async with agent.run_stream(QUESTION) as result:
        return await result.get_output()


def inspects_model(route, **options):
    from inspect_ai.model import get_model

    options |= {"responses_api": False} if route == "chat" else {}
    name = f"anthropic/{CLAUDE}" if route == "messages" else f"openai/{GPT}"
    return get_model(name, memoize=False, **options)


async def inspect_ai(route, stream):
    from inspect_ai import Task, eval_async
    from inspect_ai.dataset import Sample
    from inspect_ai.solver import generate, system_message, use_tools
    from inspect_ai.tool import ToolDef

    async def weather(city: str) -> str:
        return get_weather(city)

    tool = ToolDef(weather, "get_weather", "Gives the weather.", {"city": "The name of a city."})
    task = Task(
        [Sample(QUESTION)], solver=[system_message(INSTRUCTIONS), use_tools(tool), generate()]
    )
    with tempfile.TemporaryDirectory() as logs:
        model = inspects_model(route, streaming=stream)
        [log] = await eval_async(task, model=model, log_dir=logs, ctl_server=False, **LIMIT)
        return log.error.message if log.error else log.samples[0].output.completion


async def overflows(route):
    """What LiteLLM and inspect-ai make of a prompt that is too long."""
    import litellm

    litellm.suppress_debug_info, told = True, "no error"
    try:
        if route == "responses":
            await litellm.aresponses(model=f"openai/{GPT}", input=TOO_LONG)
        else:
            model = f"anthropic/{CLAUDE}" if route == "messages" else f"openai/{GPT}"
            await litellm.acompletion(model, [{"role": "user", "content": TOO_LONG}])
    except Exception as error:
        told = type(error).__name__
    return [told, (await inspects_model(route).generate(TOO_LONG)).stop_reason]


def point_at(url, session):
    base = f"{url}/sessions/{session}"
    os.environ |= {"OPENAI_BASE_URL": f"{base}/v1", "ANTHROPIC_BASE_URL": base}


async def main(url, key):
    os.environ |= {"OPENAI_API_KEY": key, "ANTHROPIC_API_KEY": key}
    loops, too_long = {}, {}
    for route in ("responses", "chat", "messages"):
        for run in (agents_sdk, pydantic_ai, inspect_ai)[route == "messages" :]:
            for stream in (False, True):
                point_at(
                    url, session := f"{run.__name__}-{route}-{'stream' if stream else 'whole'}"
                )
                loops[session] = await run(route, stream)
        point_at(url, "too-long")
        too_long[route] = await overflows(route)
    print(json.dumps({"loops": loops, "too_long": too_long}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
