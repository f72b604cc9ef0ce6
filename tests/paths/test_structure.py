from itertools import permutations

import pytest

from podwall.paths.structure import find_structure
from tests.paths.flows import (
    PANEL,
    calls,
    chain,
    debate,
    fan,
    free_talk,
    interleaved,
    log_of,
    review_loop,
    runs_of,
    shuffled,
    wander,
)


def two_nested_loops(rng):
    agents = ["plan"]
    for _ in range(rng.randint(1, 3)):
        agents += ["code", "test"] * rng.randint(1, 4) + ["review"]
    return chain(*agents, "ship")


def reviewer_with_two_ways_back(rng):
    ways = rng.choices([["write", "review"], ["plan", "write", "review"]], k=rng.randint(0, 3))
    return chain("in", "plan", "write", "review", *(agent for way in ways for agent in way), "out")


def loop_through_a_fixer(rng):
    return chain("in", "write", "check", *["fix", "check"] * rng.choice([0, 0, 1, 2, 5]), "out")


def rare_loop(rng):
    return chain("in", "write", "check", *["write", "check"] * (rng.random() < 0.2), "out")


def long_loop(rng):
    return chain("in", *[f"s{i}" for i in range(40)] * rng.randint(1, 3), "out")


def scripted_hub(rng):
    return calls("hub", "plan", "write", "check", *["fix", "check"] * rng.randint(0, 4), "ship")


def hub_that_asks_one_agent_often(rng):
    middle = ["write", "check"] * rng.randint(1, 4)
    return calls("hub", "db", "plan", "db", *middle, "db", "ship", "db")


def parallel_chains(rng):
    strands = [chain("split", f"{s}1", f"{s}2", "join") for s in "abc"]
    return [("in", "split"), *interleaved(rng, *strands), ("join", "out")]


def parallel_calls_logged_in_pairs(rng):
    return [("in", "hub"), *calls("hub", *shuffled(rng, "abcd")), ("hub", "out")]


def parallel_in_a_loop(rng):
    edges = [("in", "hub")]
    for _ in range(rng.randint(1, 4)):
        edges += fan(rng, "hub", "abc", "check") + chain("check", "hub")
    return [*edges[:-1], ("check", "out")]


def loop_in_one_parallel_strand(rng):
    looping = chain("split", *["write", "check"] * rng.randint(1, 4), "join")
    strands = [looping, chain("split", "b1", "b2", "join"), chain("split", "c", "join")]
    return [("in", "split"), *interleaved(rng, *strands), ("join", "out")]


def fan_out_of_any_width(rng):
    strands = [calls("hub", "worker")] * rng.randint(1, 9)
    return [("in", "hub"), *interleaved(rng, *strands), ("hub", "out")]


def often_cut_short(rng):
    return chain(*"abcdefgh")[: rng.randint(1, 7) if rng.random() < 0.35 else None]


def two_agents_chatting(rng):
    return chain(*("ab" * 20)[: rng.randint(2, 30)])


def either_side_speaks_last(rng):
    first, second = (list(pair * 3)[: rng.randint(2, 6)] for pair in ("ab", "cd"))
    return chain("in", *first, *second, "out")


def loop_of_three_left_anywhere(rng):
    return chain("in", *("abc" * 3)[: rng.randint(1, 9)], "out")


def with_noise(maker, share):
    def noisy(rng):
        edges = maker(rng)
        if rng.random() < share:
            agents = sorted({agent for edge in edges for agent in edge})
            edges.insert(rng.randrange(len(edges)), tuple(rng.sample(agents, 2)))
        return edges

    noisy.__name__ = f"noisy_{maker.__name__}"
    return noisy


def router(rng):
    return chain("user", "router", rng.choice(PANEL), "writer", "user")


def lopsided_router(rng):
    return chain("in", "router", rng.choices(PANEL, [7, 2, 1])[0], "writer", "out")


def bare_router(rng):
    return chain("in", rng.choice(PANEL), "out")


def long_debate(rng):
    return chain("in", "plan", *wander(rng, PANEL, 20, 60), "judge", "out")


def debate_of_random_pairs(rng):
    talk = [tuple(rng.sample(PANEL, 2)) for _ in range(rng.randint(3, 9))]
    return chain("in", "plan", "bull") + talk + chain("quant", "judge", "write", "out")


def debate_in_any_order(rng):
    return chain("in", "plan", *shuffled(rng, PANEL), "judge", "out")


def debate_and_a_loop(rng):
    again = ["write", "check"] * rng.randint(1, 5)
    return chain("in", "plan", *wander(rng, PANEL, 2, 8), "judge", *again, "out")


def debate_straight_into_a_loop(rng):
    again = ["write", "check"] * rng.randint(1, 5)
    return chain("in", "plan", *wander(rng, PANEL, 2, 8), *again, "out")


def debate_cut_short(rng):
    edges = debate(rng)
    return edges[: rng.randint(1, len(edges)) if rng.random() < 0.2 else None]


def debate_at_the_start(rng):
    return chain(*wander(rng, PANEL, 2, 8), "judge", "write", "check", "out")


def debate_at_the_end(rng):
    return chain("in", "fetch", "clean", "plan", *wander(rng, PANEL, 2, 8))


def some_of_the_panel(rng):
    asked = rng.sample(PANEL, rng.randint(1, 3))
    return [("in", "plan"), *fan(rng, "plan", asked, "judge"), ("judge", "out")]


def two_debates(rng):
    first, second = wander(rng, PANEL, 2, 6), wander(rng, list("xyz"), 2, 6)
    return chain("in", "plan", *first, "judge", "write", *second, "check", "out")


def choice_after_choice(rng):
    return chain("a", rng.choice("12"), "b", rng.choice("34"), "c", rng.choice("56"), "d")


def free_talk_between_fixed_agents(rng):
    return chain("user", "plan", *wander(rng, list("abcdefg"), 8, 20), "write", "user")


def hub_with_a_free_choice(rng):
    return [("user", "hub"), *calls("hub", *rng.choices("abcde", k=rng.randint(2, 12)))]


def talk_among_hundreds(rng):
    return chain(*map(str, rng.sample(range(300), 6)))


def structures(maker):
    return [find_structure(log_of(runs_of(maker, 120, seed))) for seed in range(3)]


@pytest.mark.parametrize(
    "maker",
    [
        review_loop,
        two_nested_loops,
        reviewer_with_two_ways_back,
        loop_through_a_fixer,
        rare_loop,
        long_loop,
        scripted_hub,
        hub_that_asks_one_agent_often,
        parallel_chains,
        parallel_calls_logged_in_pairs,
        parallel_in_a_loop,
        loop_in_one_parallel_strand,
        fan_out_of_any_width,
        often_cut_short,
        two_agents_chatting,
        either_side_speaks_last,
        loop_of_three_left_anywhere,
    ],
)
def test_loops_order_and_early_ends_leave_one_route(maker):
    for found in structures(maker):
        assert (found.shape, len(found.routes), found.on_spine) == ("pipeline", 1, 1)


def test_three_parallel_replies_in_every_order_are_one_route():
    asks = [("hub", worker) for worker in "abc"]
    log = log_of([asks + [(w, "hub") for w in order] for order in permutations("abc")])
    found = find_structure(log)
    assert (len(log.signatures), len(found.routes), found.shape) == (6, 1, "pipeline")


@pytest.mark.parametrize("maker", [review_loop, parallel_chains, scripted_hub])
def test_a_few_stray_messages_do_not_make_a_region(maker):
    for found in structures(with_noise(maker, 0.05)):
        assert found.shape == "pipeline"
        assert 0.85 < found.on_spine < 1


@pytest.mark.parametrize(
    "maker",
    [
        debate,
        router,
        lopsided_router,
        bare_router,
        long_debate,
        debate_of_random_pairs,
        debate_in_any_order,
        debate_and_a_loop,
        debate_straight_into_a_loop,
        debate_cut_short,
        debate_at_the_start,
        debate_at_the_end,
        some_of_the_panel,
        with_noise(debate, 0.05),
    ],
)
def test_one_region_is_a_branch_point_and_names_only_its_agents(maker):
    for found in structures(maker):
        assert [sorted(region.agents) for region in found.regions] == [sorted(PANEL)]
        assert found.shape == "branch_point"


def test_a_region_knows_its_neighbours_and_whether_it_is_one_choice():
    (talk,), (choice,) = structures(debate)[0].regions, structures(router)[0].regions
    assert (talk.after, talk.before, talk.is_one_choice) == ("planner", "judge", False)
    assert (choice.after, choice.before, choice.is_one_choice) == ("router", "writer", True)


def test_a_hubs_free_choice_is_found_between_its_fixed_calls():
    def maker(rng):
        free = rng.choices(PANEL, k=rng.randint(1, 5))
        return calls("hub", "db", "plan", "fetch", *free, "write", "db", "ship")

    for found in structures(maker):
        (region,) = found.regions
        assert (found.shape, region.hub, {*region.agents}) == (
            "branch_point",
            "hub",
            {"hub", *PANEL},
        )


def test_an_optional_stage_is_a_branch_point():
    for found in structures(lambda rng: chain("a", "b", *["x"] * (rng.random() < 0.4), "c", "d")):
        assert (found.shape, found.regions[0].agents) == ("branch_point", ["x"])


def test_a_loop_whose_exits_lead_to_different_agents_is_a_region():
    def maker(rng):
        talk = ("ab" * 3)[: rng.randint(2, 6)]
        return chain("in", *talk, "yes" if talk[-1] == "a" else "no", "out")

    assert [len(found.regions) for found in structures(maker)] == [1] * 3


def test_two_endings_are_a_branch_point():
    for found in structures(lambda rng: chain("a", "b", "c", rng.choice(["yes", "yes", "no"]))):
        assert (found.shape, found.regions[0].agents) == ("branch_point", ["yes", "no"])


@pytest.mark.parametrize(
    "maker",
    [free_talk, free_talk_between_fixed_agents, hub_with_a_free_choice, talk_among_hundreds],
)
def test_variation_nearly_everywhere_is_a_swarm(maker):
    assert [found.shape for found in structures(maker)] == ["swarm"] * 3


@pytest.mark.parametrize(
    ("maker", "agents"),
    [(two_debates, [PANEL, "xyz"]), (choice_after_choice, ["12", "34", "56"])],
)
def test_separate_regions_are_listed_in_order(maker, agents):
    for found in structures(maker):
        assert [set(region.agents) for region in found.regions] == list(map(set, agents))
        assert found.shape == "swarm"


def test_small_departures_all_along_the_way_are_a_swarm():
    def maker(rng):
        return chain(*(f"{i}" if rng.random() > 0.02 else f"other{i}" for i in range(60)))

    assert [found.shape for found in structures(maker)] == ["swarm"] * 3


def test_a_large_log_is_aligned_on_a_sample_that_ignores_the_order_of_runs():
    runs = runs_of(long_debate, 1500)
    found, backwards = find_structure(log_of(runs)), find_structure(log_of(runs[::-1]))
    assert found.runs < 1500
    assert found.shape == "branch_point"
    assert found == backwards
