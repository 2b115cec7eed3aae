import random

import pytest

from endstop.backends.pool.replica import Replica
from endstop.backends.pool.routing import Router
from endstop.contract import model_input
from endstop.contract.model_input import ModelInput


def test_a_prompt_follows_the_longest_earlier_prompt_that_it_begins_with():
    randomness, router, up = random.Random(0), Router(), [Replica(None) for _ in range(5)]
    homes = {}
    for _ in range(400):
        salt, earlier = randomness.choice([(None, ()), ("a", ()), *list(homes)[-9:]])
        prompt = earlier + tuple(randomness.choices(range(999), k=randomness.randint(2, 40)))
        prefixes = [(salt, prompt[:length]) for length in range(len(prompt), 0, -1)]
        expected = next(filter(None, map(homes.get, prefixes)), None)
        least_recent = min(up, key=lambda replica: replica.last_given)
        homes[salt, prompt] = router.choose(ModelInput(list(prompt), salt), up)
        assert homes[salt, prompt] is (expected or least_recent)


def test_another_salt_is_another_prompt():
    router, up = Router(), [Replica(None), Replica(None)]
    chosen = [router.choose(ModelInput([1] * 40, salt), up) for salt in "abab"]
    assert chosen == up * 2


@pytest.mark.parametrize("shares_a_prefix", [False, True])
def test_the_work_to_route_does_not_grow_with_the_lengths_seen(monkeypatch, shares_a_prefix):
    router, up, hashes = Router(), [Replica(None), Replica(None)], []
    for length in range(1, 2000, 3):
        router.choose(ModelInput([7 if shares_a_prefix else length] * length + [1]), up)
    extend_key = model_input.extend_key
    monkeypatch.setattr(model_input, "extend_key", lambda *a: hashes.append(1) or extend_key(*a))
    router.choose(ModelInput([7] * 2048), up)
    assert len(hashes) <= 2048 // 16 + (120 if shares_a_prefix else 30)
