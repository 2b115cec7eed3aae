"""Writes the generated part of docs/sampling-params.md: python -m scripts.sampling_params_page"""

from pathlib import Path

from endstop.backends.adapters import OUTSIDE_ENGINES, load_adapter
from endstop.contract.params import SETTINGS, SamplingParams

PAGE = Path(__file__).parent.parent / "docs/sampling-params.md"
END = "<!-- Above: written by scripts/sampling_params_page.py. Below: edit freely. -->\n"
DIALECTS = {name: load_adapter(name).dialect for name in OUTSIDE_ENGINES}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def by_engine(title, **columns):
    """A column is a topic of `Adapter.unaided`, or a function of the dialect."""
    rows = [
        [
            f"`{name}`",
            *(
                load_adapter(name).unaided.get(c, "") if isinstance(c, str) else c(dialect)
                for c in columns.values()
            ),
        ]
        for name, dialect in DIALECTS.items()
    ]
    return f"## {title}\n\n" + table(["Engine", *columns], rows)


def greedy_spelling(dialect):
    sent = dialect.spell(SamplingParams(temperature=0))
    fields = [dialect.settings[name].field for name in ("temperature", "top_k")]
    return ", ".join(f"`{field}={sent[field]:g}`" for field in fields if field)


def entry_cell(entry):
    return f"{entry.support}: `{entry.field}`" if entry.field else str(entry.support)


def generated():
    statuses = [
        [f"`{s}`", *(entry_cell(d.settings[s]) for d in DIALECTS.values())] for s in SETTINGS
    ]
    quirks = [
        [f"`{name}`", f"`{quirk.setting}`", str(quirk.support), quirk.reason]
        for name, dialect in DIALECTS.items()
        for quirk in dialect.quirks
    ]
    sections = [
        "# Sampling parameters on each engine\n\nWhat each engine does by itself, and what Endstop "
        "sends it. [Backends](backends.md#what-was-tested)\nsays which engines were run; the rest "
        "is read from their source. `endstop explain` shows this for\none config.\n",
        by_engine(
            "Turning top-k off",
            **{"`null`": "top_k null", "`-1`": "top_k -1", "`0`": "top_k 0"},
            **{"Endstop sends": lambda dialect: f"`{dialect.top_k_off}`"},
        ),
        by_engine("Greedy", **{"By itself": "greedy", "Endstop sends": greedy_spelling}),
        by_engine("Filter order", **{"By itself": "filters"}),
        by_engine("Logprob modes", **{"By itself": "logprobs"}),
        by_engine(
            "Stops", **{"Strings": "stop", "Ids": "stop_token_ids", "`min_tokens`": "min_tokens"}
        ),
        by_engine("Values that a request leaves out", **{"The server or API uses": "omitted"}),
        "## Each setting through Endstop\n\n"
        + table(["Setting", *(f"`{n}`" for n in DIALECTS)], statuses),
        "Some values, or some settings together, fare worse:\n\n"
        + table(["Engine", "Setting", "Status", "Why"], quirks),
        END,
    ]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(generated() + PAGE.read_text().partition(END)[2])
