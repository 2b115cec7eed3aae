import datetime
import json
import tracemalloc
from collections import deque

import pyarrow as pa
import pytest
from pyarrow import parquet

from endstop import Completion, EndstopError
from endstop.batch.input_file import read_rows
from endstop.batch.output import json_line, output_record
from endstop.batch.row import parse_row

EXPECTED = [("a", "é, x", {"stop": ("\n",), "temperature": 0.5}), ("b", "two\nlines", {})]
LINES = (
    '{"id": "a", "prompt": "é, x", "stop": "\\n", "temperature": 0.5}\n'
    '{"id": "b", "prompt": "two\\nlines", "stop": null, "temperature": NaN}\n'
)
CSV = 'id,prompt,stop,temperature\na,"é, x",\\n,0.5\nb,"two\nlines",,\n'


def read(tmp_path, name, content, encoding="utf-8"):
    path = tmp_path / name
    path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
    return list(map(summary, read_rows(path)))


def summary(raw):
    try:
        row = parse_row(raw)
    except EndstopError as error:
        return f"{raw.place}: {error}"
    return row.id, row.request.prompt, row.request.params.given()


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.jsonl", "\r\n" + LINES.replace("\n", "\r\n\r\n")),
        ("a.json", LINES),
        ("a.json", json.dumps(list(map(json.loads, LINES.splitlines())), indent=2)),
        ("a.jsonl", json.dumps(list(map(json.loads, LINES.splitlines())))),
        ("a.json", "// notes\n[\n" + LINES.replace("\n", ",\n// more\n") + "]"),
        ("no-extension", LINES),
        ("a.csv", CSV),
        ("a.CSV", "My prompts\n\n" + CSV + ",,,\n"),
        ("a.csv", 'sep=;\nID; Prompt ;Stop;Temperature;\na;é, x;"\n";0,5;\nb;"two\nlines";None;NA'),
        ("a.tsv", "id\tprompt\tstop\ttemperature\na\té, x\t['\\n']\t0.5\nb\t\"two\nlines\""),
        ("a.csv", 'id, prompt, stop, temperature\na, "é, x", \\n, 0.5\nb, "two\nlines", ,'),
    ],
)
def test_ordinary_spellings_read_alike(tmp_path, name, text, encoding):
    assert read(tmp_path, name, text, encoding) == EXPECTED


def test_a_windows_code_page_warns_and_another_is_not_guessed(tmp_path):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(tmp_path, "a.csv", CSV, "cp1252") == EXPECTED
    assert "--encoding" in read(tmp_path, "a.csv", "prompt\nпривет", "cp1251")[0]
    assert summary(next(read_rows(tmp_path / "a.csv", "cp1251")))[1] == "привет"


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "é",
        "€5",
        "£10 ± 2°",
        "«Ça va?»",
        "Það er í lagi",
        "Hyvää päivää",
        "it’s – “so”…",
        "Größe",
        "naïve",
        "µm",
    ],
)
def test_western_text_however_short(tmp_path, text, encoding):
    assert read(tmp_path, "a.csv", f"prompt\r{text}", encoding) == [(None, text, {})]


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_an_accent_at_the_end_of_a_large_file_is_read_in_flat_memory(tmp_path, encoding):
    path = tmp_path / "a.csv"
    path.write_text("prompt\n" + f"{'a' * 4000}\n" * 2000 + "café\n", encoding)
    tracemalloc.start()
    [last] = deque(read_rows(path), maxlen=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (last.content, peak < 1 << 20) == ({"prompt": "café"}, True)


def test_a_damaged_line_does_not_garble_the_rest_of_a_utf8_file(tmp_path):
    bad, good = read(tmp_path, "a.csv", b"prompt\ncaf\xe9\n" + "café 界".encode())
    assert ("not UTF-8" in bad, good[1]) == (True, "café 界")


def test_a_bad_line_costs_no_other(tmp_path):
    lines = [b'{"prompt": "a', b"[1]", b"", b'{"prompt": "\xff\xfe\xfd"}', b'{"text": "a"}']
    lines += [b'{"prompt": "a", "prompt": "b"}', b'{"prompt": "a", "prompt_token_ids": [1]}']
    *bad, good = read(tmp_path, "a.jsonl", b"\n".join([*lines, b'{"prompt": "fine"}']))
    causes = ["not JSON", "an object", "not UTF-8", "no prompt", "twice", "both"]
    for message, line, cause in zip(bad, [1, 2, 4, 5, 6, 7], causes, strict=True):
        assert message.startswith(f"line {line}: ")
        assert cause in message
    assert good == (None, "fine", {})


def test_a_stray_quote_costs_one_row(tmp_path):
    text = 'prompt,n\n"two\nlines",1\n"open,1\nfine,2\na,b,c\nx,1.000\n'
    first, stray, fine, wide, ambiguous = read(tmp_path, "a.csv", text)
    assert (first[1], fine) == ("two\nlines", (None, "fine", {"n": 2}))
    assert [each[:7] for each in (stray, wide, ambiguous)] == ["line 4:", "line 6:", "line 7:"]


def test_numbers_as_spreadsheets_show_them(tmp_path):
    rows = read(tmp_path, "a.csv", "prompt;max_tokens\na;1,200\na;1.200\na;1\xa0200\na;1200.0")
    assert [row[2] for row in rows] == [{"max_tokens": 1200}] * 4


def test_cells_that_only_look_structured_stay_text(tmp_path):
    assert read(tmp_path, "a.csv", "id,prompt,stop\n007, None,[END]\n") == [
        ("007", " None", {"stop": ("[END]",)})
    ]


def test_parquet_with_structs_maps_and_dates(tmp_path):
    table = pa.table(
        {
            "messages": [[{"role": "user", "content": "a", "name": None}], None],
            "prompt_token_ids": [None, [1, 2]],
            "logit_bias": pa.array([[(5, 1.0)], None], pa.map_(pa.int64(), pa.float64())),
            "text": [datetime.date(2020, 1, 2), None],
            "score": [float("nan"), 1.0],
        }
    )
    parquet.write_table(table, tmp_path / "a.parquet")
    rows = list(read_rows(tmp_path / "a.parquet"))
    assert list(map(summary, rows)) == [
        (None, [{"role": "user", "content": "a"}], {"logit_bias": {5: 1.0}}),
        (None, [1, 2], {}),
    ]
    done = Completion(
        text="a\u2028", finish_reason="stop", stop_reason=0, token_ids=[], prompt_token_ids=[]
    )
    [line] = json_line(output_record(done, 0, parse_row(rows[0]).carried)).splitlines()
    written = json.loads(line)
    assert [written[k] for k in ("text", "input_text", "score")] == ["a\u2028", "2020-01-02", None]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\na,b", "no header with a prompt"),
        ("a.csv", "prompt,n,n\na,1,2", "two columns named 'n'"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": }\n]', "line 3"),
        ("a.parquet", "prompt", "[Pp]arquet"),
        ("a.xlsx", b"PK\x03\x04", "workbook"),
    ],
)
def test_files_that_cannot_be_read(tmp_path, name, content, message):
    with pytest.raises(EndstopError, match=message):
        read(tmp_path, name, content)
