"""Models in a trace. Apart from the other tests, whose spawned workers need no model library."""

from contextlib import closing

from podwall.integrations.serving import chat_stage
from tests.integrations.calls import run
from tests.models.provider import Provider, Says
from tests.pods.triage import CASE
from tests.tracing.debating import REPLIES, debate_with


async def test_a_pod_has_its_turns_calls_and_checkpoint(any_site, collector):
    def doubts(proposal, case):
        return "too_easy\nThe log says ReadTimeout."

    with closing(Provider(*REPLIES)) as provider:
        async with any_site.runtime() as runtime:
            await runtime.run(debate_with(provider, checkpoint=doubts), CASE)
    turns = [*["invoke_agent historian"] * 2, *[("invoke_agent reader", ["chat small"])] * 2]
    assert collector.tree() == [("decide", [("triage", ["checkpoint doubts", *turns])])]
    assert [turn["podwall.round"] for turn in collector.named("invoke_agent reader")] == [1, 2]
    for call in collector.named("chat small"):
        usage = (call["gen_ai.usage.input_tokens"], call["gen_ai.usage.output_tokens"])
        assert (call["gen_ai.provider.name"], usage) == ("openai", (30, 12))
    for [span] in map(collector.named, ("triage", "checkpoint doubts")):
        assert (span["podwall.accepted"], span["podwall.reason"]) == (False, "too_easy")
    assert collector.named("decide")[0]["podwall.tokens"] == 84 == collector.total("podwall.tokens")
    assert collector.total("podwall.pod.decisions", accepted=False) == 1
    assert collector.total("podwall.pages", owner="ci-oncall") == 1
    assert collector.total("gen_ai.client.token.usage") == 4
    assert not any(b"ReadTimeout" in body for _, _, body in collector.requests)


async def test_a_serving_endpoints_call_has_its_usage(collector):
    with closing(Provider(Says("Yes."))) as provider:

        @chat_stage(f"{provider.url}/chat/completions", returns=str, params={"model": "small"})
        def reply(text: str) -> str:
            return text

        assert (await run(reply, "Well?")).output == "Yes."
    [call] = [span for span in collector.spans if span.name.startswith("chat ")]
    assert (call["gen_ai.usage.input_tokens"], call["gen_ai.usage.output_tokens"]) == (30, 12)


async def test_dollars_are_on_the_call_the_run_and_a_counter(collector):
    with closing(Provider(Says("Yes."))) as provider:

        @chat_stage(f"{provider.url}/chat/completions", returns=str, params={"model": "gpt-4o"})
        def reply(text: str) -> str:
            return text

        await run(reply, "Well?")
    [call], [whole] = collector.named("chat gpt-4o"), collector.named("one")
    assert call["podwall.dollars"] == whole["podwall.dollars"] == 0.000195  # 30 and 12 tokens
    assert collector.total("podwall.dollars") == 0.000195
