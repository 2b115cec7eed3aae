import random

from endstop.contract.token_columns import TokenColumns


def test_cuts_joins_and_versions_agree_with_a_record_for_each_token():
    randomness = random.Random(0)
    for _ in range(300):
        columns, rows = TokenColumns([]), []
        for _ in range(5):
            ids = [randomness.randrange(99) for _ in range(randomness.randrange(4))]
            version, kept = randomness.choice([None, "a", "b"]), randomness.randrange(4)
            scores = [-token for token in ids], [{token: 0} for token in ids]
            later = TokenColumns(ids, *scores, weight_versions=version and [version] * len(ids))
            columns.extend(later.sliced(0, kept))
            rows += [[token, -token, {token: 0}, version] for token in ids[:kept]]
            if randomness.random() < 0.4:  # the engine reports a version for earlier tokens
                start = randomness.randrange(8)
                end, version = start + randomness.randint(1, 4), randomness.choice("ab")
                columns.set_versions([{"version": version, "start": start, "end": end}])
                for row in rows[start:end]:
                    row[3] = version
        joined = zip(
            columns.token_ids, columns.logprobs or (), columns.top_logprobs or (), strict=True
        )
        assert list(map(list, joined)) == [row[:3] for row in rows]
        ranges, by_token = columns.version_ranges(), {t: r[3] for t, r in enumerate(rows) if r[3]}
        told = [(t, each["version"]) for each in ranges for t in range(each["start"], each["end"])]
        assert told == sorted(by_token.items())
        assert len(ranges) == sum(by_token.get(t - 1) != each for t, each in by_token.items())
