import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest

HOSTILE = "</script><img src=x onerror=alert(1)>\x1b]0;title\x07\x9b2J"


@pytest.fixture
def file_of(tmp_path):
    def write(rows):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
        return path

    return write


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_a_sound_file(endstop, trained_folder, sound_rows, file_of):
    done = endstop("audit", trained_folder, file_of(sound_rows))
    assert (done.status, done.out) == (
        0,
        "No findings in 16 rows. 1,024 of 1,024 tokens rescored.\n",
    )
    assert "Rescoring tokens" in done.err


def test_a_config_is_the_claim_and_flags_win(
    endstop, trained_folder, sound_rows, file_of, tmp_path
):
    (config := tmp_path / "run.yaml").write_text("model: another\ntemperature: 0.7\n")
    command = ["audit", trained_folder, file_of(sound_rows), "--config", config]
    done = endstop(*command, "--json")
    report = json.loads(done.out)
    assert (done.status, report["format_version"], report["notes"]) == (1, 1, [])
    [finding] = report["findings"]
    assert (finding["cause"], finding["fitted"]) == ("temperature", {"temperature": 1.0})
    assert "sampled at temperature 1.0, not 0.7" in endstop(*command).out
    assert endstop(*command, "--temperature=1", "--dtype=bfloat16").status == 0


def test_rollout_text_stays_text(endstop, sampler, sound_rows, file_of, tmp_path):
    rows = [
        {"prompt_token_ids": [5], "token_ids": sampler.tokenizer.encode(HOSTILE + "<b>\x1b[2J")},
        sound_rows[0] | {"token_ids": HOSTILE},
        *(row | {"finish_reason": HOSTILE, "settings": {HOSTILE: 1}} for row in sound_rows),
    ]
    flags = ["--stop", HOSTILE, "--temperature=0.7", "--html", tmp_path / "page.html"]
    done = endstop("audit", sampler.folder, file_of(rows), *flags)
    assert (done.status, set(done.out + done.err) & set("\x1b\x07\x9b")) == (1, set())
    page = Page((tmp_path / "page.html").read_text())
    assert not {"script", "img"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    for text in (page.text, done.out):
        assert "on the stop string '</script><img src=x onerror=alert(1)>" in text
        assert "goes on with '<b>\\x1b[2J'" in text
    assert (page.tags.count("svg"), page.tags.count("circle") > 500) == (5, True)
    assert "Lengths" in page.text
    assert "Finish reasons" in page.text


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "No such file"),
        ("", [], "no rows to audit"),
        (
            '{"prompt": "a", "text": "b"}',
            [],
            "line 1: The row has no token_ids, only ['prompt', 'text']",
        ),
        ("{}", ["--budget=1000000"], "budget should be from 100 to 200,000"),
        ("{}", ["--top-p=2"], "top_p should be"),
        ("{}", ["--html=/no/such/folder/page.html"], "there is no folder /no/such/folder"),
        ('{"prompt_token_ids": [1], "token_ids": [2]}', ["--dtype=int8"], "dtype should be"),
    ],
)
def test_bad_input(endstop, trained_folder, tmp_path, content, flags, message):
    if content is not None:
        (tmp_path / "rows.jsonl").write_text(content)
    done = endstop("audit", trained_folder, tmp_path / "rows.jsonl", *flags)
    assert (done.status, done.out) == (2, "")
    assert message in done.err


def test_without_torch_it_names_the_extra():
    code = (
        "import sys; sys.modules['torch'] = None; import endstop; endstop.audit_rollouts('m', [])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "The audit needs torch. Install Endstop's 'local' extra." in done.stderr
