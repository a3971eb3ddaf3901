import json
import re
import urllib.parse

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.spec.support import SAVED_FORMS, refusals, seeded, words, write
from trtd._findings import ConditionError
from trtd._spec.reader import read_spec
from trtd._spec.secrets import read_env_file, redact

BASE = 'model_repository = "m"\nhosts = "a"\n'


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("A=b", "b"),
        ("export A = b c ", "b c"),
        ("A=", ""),
        ("A=b==", "b=="),
        ("A=b#c # note", "b#c"),
        (r"A='$b \n # c'", r"$b \n # c"),
        (r'A="\"b\" \\ \$c" # note', r'"b" \ $c'),
        ("A=5$", "5$"),
        ("; note\nA=old\nA=caf\u00e9", "caf\u00e9"),
    ],
)
def test_values(tmp_path, line, value):
    assert read_env_file(write(tmp_path / "env", line)) == {"A": value}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_as_people_save_it(tmp_path, form):
    path = write(tmp_path / "env", SAVED_FORMS[form]("A=b\nexport C='d'\nE=\"f\"\n"))
    assert read_env_file(path) == {"A": "b", "C": "d", "E": "f"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("hf_hush", "does not assign"),
        ("HF_TOKEN: hush", "does not assign"),
        ("A=hush\0", "does not assign"),
        ('A="hush', "not closed"),
        ("A='hush' hush", "text follows"),
        ("A=\u201chush\u201d", "curly quote"),
        ("A=hush\\", "backslash"),
        ("A=x\\$hush", "backslash"),
        ("A=/bin:$hush", "not expanded"),
        ('A="${hush}"', "not expanded"),
        ("A=$(cat hush)", "not expanded"),
        ("CUDA_VISIBLE_DEVICES=hush", "`gpus`"),
    ],
)
def test_a_bad_line_is_named_and_never_shown(tmp_path, line, cause):
    path = write(tmp_path / "env", f"B=c\n{line}\n")
    findings = refusals(read_env_file, path)
    assert [(each.cause, each.where) for each in findings] == [("env-file-invalid", f"{path}:2")]
    assert cause in words(findings)
    assert "hush" not in words(findings)


def test_a_missing_env_file_may_be_waited_for(tmp_path):
    with pytest.raises(ConditionError, match="does not exist"):
        read_env_file(tmp_path / "env")


@pytest.mark.parametrize(
    "text",
    [
        'HF_TOKEN = "hush"',
        "HF_TOKEN = hush",
        'env = "HF_TOKEN=hush"',
        'env = ["HF_TOKEN=hush"]',
        '[env]\nHF_TOKEN = "hush"',
        '[env]\nHF_TOKEN = "hush',
        '[env]\n"HF_TOKEN=hush" = ""',
        '[env]\nAWS_SECRET_ACCESS_KEY = "hush"',
        '[env]\nhttps_proxy = "http://me:hush@proxy.test"',
        'state_dir = "s3://me:hush@bucket"',
        'server_args = ["--a=hush --b=hush"]',
    ],
)
def test_a_secret_in_the_spec_is_refused_and_never_shown(tmp_path, text):
    findings = refusals(read_spec, write(tmp_path / "s.toml", BASE + text))
    assert "hush" not in words(findings)


@pytest.mark.parametrize(
    "name", ["HF_TOKEN_PATH", "TOKENIZERS_PARALLELISM", "HF_HUB_DISABLE_IMPLICIT_TOKEN"]
)
def test_names_that_only_resemble_a_secret(tmp_path, name):
    assert read_spec(write(tmp_path / "s.toml", f"{BASE}env.{name} = 1")).env == {name: "1"}


def test_a_spec_holds_only_the_path_of_its_env_file(tmp_path):
    write(tmp_path / "env", "HF_TOKEN=hf_hush")
    spec = read_spec(write(tmp_path / "s.toml", BASE + 'env_file = "env"'))
    assert spec.env_file == tmp_path / "env"
    assert "hush" not in repr(spec)


@pytest.mark.parametrize(
    ("secrets", "text", "shown"),
    [
        ({}, "a", "a"),
        ({"A": "abcdef", "B": "abcdef.*"}, "abcdef.* abcdefg", "[redacted] [redacted]g"),
        ({"DEBUG": "1", "HF_TOKEN": ""}, "rank 1", "rank 1"),
        ({"DB_PASSWORD": "x7z"}, "bad x7z", "bad [redacted]"),
        ({"https_proxy": "http://me:hush@proxy.test/"}, "as me:hush", "as me:[redacted]"),
    ],
)
def test_redact(secrets, text, shown):
    assert redact(text, secrets) == shown


@seeded
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n")))
def test_any_value_survives_double_quotes(tmp_path, value):
    escaped = re.sub(r'([\\"$`])', r"\\\1", value)
    assert read_env_file(write(tmp_path / "env", f'A="{escaped}"\n')) == {"A": value}


@seeded
@given(st.lists(st.sampled_from([*"=='\"\\$# \n\0", "export ", "A=", "hush"])).map("".join))
def test_no_message_holds_text_of_the_file(tmp_path, text):
    findings = refusals(read_env_file, write(tmp_path / "env", f"{text}\nhush"))
    assert "hush" not in words(findings)


def test_a_secret_is_hidden_also_where_a_program_has_escaped_it():
    value = "hu\"sh\\h'/ush"
    shown = redact(f"{json.dumps(value)} {value!r} {urllib.parse.quote_plus(value)}", {"A": value})
    assert shown == "\"[redacted]\" '[redacted]' [redacted]"
