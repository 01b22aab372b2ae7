"""Finding guilty parts from measurements of subsets, on modelled fabrics."""

import itertools
import random

import pytest

from pytest_burnin.diagnosis.isolation.pairs import covering_rounds
from pytest_burnin.diagnosis.isolation.rounds import run_searches, search_groups, search_pairs


def fabric(*sizes):
    return {f"s{leaf}.{n}": f"L{leaf}" for leaf, size in enumerate(sizes) for n in range(size)}


def on(leaf_of, leaf):
    return [item for item in leaf_of if leaf_of[item] == leaf]


def isolate(leaf_of, answer, search=search_groups, items=None, **options):
    """Runs a search, and checks what must hold of every one."""
    items = list(leaf_of) if items is None else items
    rounds = []

    def measure(asked):
        used = [item for group in asked[0] for item in group]
        assert used and len(used) == len(set(used)) and set(used) <= set(items)
        sizes = set(map(len, asked[0]))
        assert sizes == {2} if search is search_pairs else min(sizes) >= 2
        rounds.append(asked[0])
        return {0: [answer(group) for group in asked[0]]}

    found = run_searches({0: search(items, leaf_of, **options)}, measure)[0]
    assert found.rounds == len(rounds)
    assert sorted(found.guilty + found.cleared + found.unexplained) == sorted(items)
    return found


def without(*bad, least=2):
    return lambda group: len(group) < least or set(bad).isdisjoint(group)


def crosses(leaf_of, leaf, group):
    return len({leaf_of[item] == leaf for item in group}) == 2


both_ways = pytest.mark.parametrize(
    "how", [{}, {"search": search_pairs, "screening": True}], ids=["failed", "screening"]
)


@pytest.mark.parametrize(
    "sizes", [(2,), (3,), (1, 1, 1), (2, 1), (3, 1), (101, 1), (5, 4, 4), (32,) * 32 + (1,)]
)
@pytest.mark.parametrize("unknown", [0, 1, 4])
def test_covering_rounds_reach_everybody_in_disjoint_pairs(sizes, unknown):
    leaf_of = fabric(*sizes)
    items = [*leaf_of, *(f"u{n}" for n in range(unknown))]
    rounds = covering_rounds(items, leaf_of)
    assert 1 <= len(rounds) <= 3 and all(rounds)
    assert rounds == covering_rounds(items, leaf_of)
    for pairs in rounds:
        assert len({item for pair in pairs for item in pair}) == 2 * len(pairs)
    pairs = list(itertools.chain(*rounds))
    assert set(itertools.chain(*pairs)) == set(items)
    if 4 * max(sizes) <= 3 * sum(sizes):
        across = [(a, b) for a, b in pairs if leaf_of.get(a, "") != leaf_of.get(b, "")]
        assert set(itertools.chain(*across)) >= set(leaf_of)


@pytest.mark.parametrize("items", [[], ["a"]])
def test_fewer_than_two_items_prove_nothing(items):
    assert covering_rounds(items, {}) == []
    found = isolate({}, without(), items=items)
    assert (found.unexplained, found.rounds) == (items, 0)


@pytest.mark.parametrize("sizes", [(2,), (3,), (2, 1), (8, 8, 9)])
def test_healthy_screening_ends_with_the_covering_rounds(sizes):
    leaf_of = fabric(*sizes)
    found = isolate(leaf_of, without(), search_pairs, screening=True)
    assert found.cleared == list(leaf_of)
    assert found.rounds == len(covering_rounds(list(leaf_of), leaf_of))


@both_ways
@pytest.mark.parametrize("sizes", [(3,), (2, 1), (1, 2), (1, 1, 1), ()])
def test_one_of_three_is_named_in_three_rounds(sizes, how):
    leaf_of = fabric(*sizes)
    items = list(leaf_of) or ["a", "b", "c"]
    for bad in items:
        found = isolate(leaf_of, without(bad), items=items, **how)
        assert (found.guilty, found.unexplained, found.leaves) == ([bad], [], [])
        assert found.rounds == 3


@pytest.mark.parametrize("sizes", [(3,), (2, 1), (1, 1, 1)])
def test_a_fault_that_does_not_come_back_blames_nobody(sizes):
    found = isolate(fabric(*sizes), without())
    assert len(found.cleared) == 3 and found.rounds <= 4


@both_ways
@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_one_bad_measurement_convicts_nobody(size, how):
    for wrong in range(6):
        count = itertools.count()
        found = isolate(fabric(size), lambda _, c=count, w=wrong: next(c) != w, **how)
        assert not found.guilty


@both_ways
@pytest.mark.parametrize("sizes", [(4,), (5,), (2, 2), (3, 2), (3, 1), (2, 2, 1), (1,) * 5, (3, 3)])
@pytest.mark.parametrize("count", [1, 2])
def test_one_or_two_of_a_few_are_named(sizes, count, how):
    leaf_of = fabric(*sizes)
    for bad in itertools.combinations(leaf_of, count):
        found = isolate(leaf_of, without(*bad), **how)
        assert (found.guilty, found.leaves, found.unexplained) == (list(bad), [], [])


@both_ways
@pytest.mark.parametrize("sizes", [(2,), (3,), (2, 2), (16,), (16,) * 8])
def test_a_shortfall_everywhere_blames_nobody(sizes, how):
    leaf_of = fabric(*sizes)
    found = isolate(leaf_of, lambda _: False, **how)
    assert (found.unexplained, found.leaves) == (list(leaf_of), [])
    assert found.rounds <= 4


@pytest.mark.parametrize("good", [0.05, 0.15, 0.3, 0.5, 0.8])
def test_failures_at_random_blame_nobody(good):
    rng = random.Random(1)
    found = isolate(fabric(*[16] * 8), lambda _: rng.random() < good)
    assert not found.guilty and not found.leaves


@both_ways
@pytest.mark.parametrize("sizes", [(2, 2, 2), (2, 1, 1), (3, 3, 3), (16,) * 6])
def test_bad_uplinks_are_laid_on_the_leaf(sizes, how):
    leaf_of = fabric(*sizes)
    found = isolate(leaf_of, lambda group: not crosses(leaf_of, "L0", group), **how)
    assert (found.leaves, found.guilty, found.unexplained) == (["L0"], [], [])


@both_ways
@pytest.mark.parametrize("sizes", [(2, 2), (3, 2), (16, 16), (8,) * 5])
def test_every_leaf_is_named_when_no_pair_crosses(sizes, how):
    leaf_of = fabric(*sizes)
    found = isolate(leaf_of, lambda group: len({leaf_of[item] for item in group}) == 1, **how)
    assert (found.leaves, found.guilty) == (sorted(set(leaf_of.values())), [])


@both_ways
@pytest.mark.parametrize("sizes", [(3, 3), (3, 2), (4, 4, 4), (16,) * 6])
def test_a_dead_leaf_is_named_and_its_items_are_not_cleared(sizes, how):
    leaf_of = fabric(*sizes)
    found = isolate(leaf_of, without(*on(leaf_of, "L0")), **how)
    assert (found.leaves, found.guilty, found.unexplained) == (["L0"], [], on(leaf_of, "L0"))


@pytest.mark.parametrize("share", [0.25, 0.5, 1])
def test_a_bad_server_is_told_from_a_partly_bad_uplink_on_its_leaf(share):
    leaf_of = fabric(*[32] * 4)

    def answer(group):
        routed_badly = random.Random(str(sorted(group))).random() < share
        return "s1.7" not in group and not (crosses(leaf_of, "L1", group) and routed_badly)

    found = isolate(leaf_of, answer)
    assert (found.leaves, found.guilty) == (["L1"], ["s1.7"])


def test_an_item_that_fails_only_across_leaves_is_neither_blamed_nor_cleared():
    leaf_of = fabric(8, 8, 8)
    found = isolate(leaf_of, lambda group: not ("s0.3" in group and crosses(leaf_of, "L0", group)))
    assert (found.guilty, found.leaves, found.unexplained) == ([], [], ["s0.3"])


def test_ten_bad_servers_are_named_through_noise():
    leaf_of = fabric(*[32] * 32)
    for seed in range(3):
        rng = random.Random(seed)
        bad = rng.sample(list(leaf_of), 10)
        found = isolate(leaf_of, lambda g, b=bad, r=rng: without(*b)(g) != (r.random() < 0.01))
        assert set(found.guilty) == set(bad) and found.rounds <= 6


@pytest.mark.parametrize(
    ("size", "least", "count"),
    [(4, 3, 1), (7, 4, 1), (33, 8, 1), (65, 40, 1), (128, 16, 2), (128, 8, 4)],
)
def test_a_fault_of_large_groups_is_bisected(size, least, count):
    leaf_of = {f"s{n}": f"L{n // 8}" for n in range(size)}
    for seed in range(5):
        bad = random.Random(seed).sample(list(leaf_of), count)
        found = isolate(leaf_of, without(*bad, least=least))
        assert set(found.guilty) == set(bad) and not found.unexplained


@pytest.mark.parametrize(
    "answer",
    [
        lambda group: len(group) < 16,
        without("s1.1", least=64),
        without(*on(fabric(8, 8), "L1"), least=16),
    ],
    ids=["size alone", "only all together", "a leaf"],
)
def test_a_fault_of_large_groups_that_is_no_one_item_is_not_guessed(answer):
    found = isolate(fabric(*[8] * 8), answer)
    assert not found.guilty and not found.cleared


@both_ways
def test_what_was_not_measured_is_no_evidence(how):
    leaf_of = fabric(4, 4)
    found = isolate(leaf_of, lambda _: None, **how)
    assert found.unexplained == list(leaf_of) and found.rounds <= 4
    found = isolate(leaf_of, lambda group: None if "s0.1" in group else True, **how)
    assert (found.guilty, found.unexplained) == ([], ["s0.1"])


@pytest.mark.parametrize("pairs_pass", [False, True])
def test_a_search_ends_whatever_it_is_told(pairs_pass):
    for seed in range(150):
        rng = random.Random(seed)
        leaf_of = fabric(*(rng.randint(1, 9) for _ in range(rng.randint(1, 4))))

        def answer(group, rng=rng):
            return (pairs_pass and len(group) == 2) or rng.choice([True, False, None])

        assert isolate(leaf_of, answer).rounds <= 100


def test_searches_share_their_rounds():
    calls = []

    def measure(asked):
        calls.append(set(asked))
        return {rail: [without("b1")(group) for group in asked[rail]] for rail in asked}

    rails = {rail: [f"{rail}{n}" for n in range(n)] for rail, n in {"a": 4, "b": 4, "c": 1}.items()}
    searches = {rail: search_pairs(ports, {}, screening=True) for rail, ports in rails.items()}
    found = run_searches(searches, measure)
    assert [found[rail].guilty for rail in rails] == [[], ["b1"], []]
    assert calls == [{"a", "b"}] + [{"b"}] * (found["b"].rounds - 1)
