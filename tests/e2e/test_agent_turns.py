"""An agent's next turn, from the router to the cache of a real worker."""

from tests.e2e.test_tools import TOOLS
from tests.support.engines import random_tokens
from tests.support.fleets import fleet, requests_seen
from tests.support.scripted_worker import scripted
from tests.support.servers import Server


def after_a_call(client, messages, **options):
    """The next turn's messages, and the usage of this one."""
    answer = client.generate(messages=messages, tools=TOOLS, parallel_tool_calls=False, **options)
    [call] = answer.choices[0].tool_calls
    called = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [*messages, called, {"role": "tool", "content": "dry", "tool_call_id": call.id}], answer.usage


def test_the_next_turn_finds_its_prefix_after_a_flood_of_other_prompts(tiny):
    blocks = 100
    with Server("serve", tiny, "--device=cpu", f"--kv-cache-memory={blocks * 8192}") as server:
        client, forced = server.ready().client, {"tool_choice": "now", "seed": 1}
        messages, first = after_a_call(client, [{"role": "user", "content": "Rain?"}], **forced)
        for seed in range(blocks // 5):
            client.generate(prompt_token_ids=random_tokens(160, seed), max_tokens=1)
        _, second = after_a_call(client, messages, **forced)
    assert second.cached_tokens >= first.prompt_tokens - 32 > 100


def test_agents_with_one_system_prompt_spread_over_the_workers_and_each_returns_to_its_own():
    system = {"role": "system", "content": "Be kind. " * 400}
    with fleet(scripted(), scripted()) as (router, *workers):
        homes = []

        def served_by(call, *arguments, **options):
            before = requests_seen(*workers)
            result = call(*arguments, **options)
            return [now - then for now, then in zip(requests_seen(*workers), before, strict=True)].index(1), result

        for number in range(6):
            home, (messages, _) = served_by(
                after_a_call, router.client, [system, {"role": "user", "content": str(number)}]
            )
            homes.append((home, messages))
        assert 2 <= sum(home for home, _ in homes) <= 4
        for home, messages in homes:
            assert served_by(router.client.generate, messages=messages, tools=TOOLS)[0] == home
