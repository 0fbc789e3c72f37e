import html
import json
import shlex
from pathlib import Path
from urllib.parse import quote, quote_plus
from xml.etree import ElementTree

import pytest

from attn_qa import files, masking
from attn_qa.masking import mask
from attn_qa.results import read_result

TOKEN = "hf_QwErTyUiOpAsDfGhJkLzXcVbNm12345678"
AWKWARD = "p&ss w'rd\"<ü>\\/9"
RESULT = Path(__file__).parents[1] / "released/v0_1/result.json"


@pytest.mark.parametrize(
    "name",
    [
        *("HF_TOKEN", "HF_TOKEN_READ", "GITHUB_PAT", "PGPASSWORD", "DB_PASS", "CLIENT_SECRET", "OPENAI_KEY"),
        *("WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "MY_CREDENTIALS", "apiKey"),
    ],
)
def test_a_variable_that_is_named_like_a_secret_is_masked(name):
    masking.learn_variables({name: TOKEN})
    assert mask(f"got {TOKEN}.") == "got ****."


def test_variables_that_only_sound_like_secrets_are_left():
    variables = {
        "TOKENIZERS_PARALLELISM": "false",
        "MAX_TOKENS": "4096",
        "HF_TOKEN_PATH": "/nowhere/huggingface/token",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/account.json",
        "PWD": "/usr/lib",
        "UV_KEYRING_PROVIDER": "subprocess",
        "CACHE_KEY": "linux",
    }
    masking.learn_variables(variables)
    assert mask(str(variables)) == str(variables)


@pytest.mark.parametrize(
    "command",
    [
        *("--hf-token=X", "--hf-token X", "-token X", "env HF_TOKEN=X train", "wandb.api_key=X"),
        *("+wandb.api_key=X", "--env=HF_TOKEN=X", "--set a=1,password=X,b=2", "--use_auth_token X"),
        *("bash -c 'HF_TOKEN=X python train.py'", "bash -ec 'cd a; train --api-key \"X\"; echo done'"),
        *("""--config '{"api_key": "X"}'""", "-H 'Authorization: Bearer X'", "https://me:X@host/simple"),
        *("--api-keys=X", "--hf-tokens=X", "--new-token=X"),
        *("git+https://X@host/repository", "'https://host/file?a=1&access_token=X'"),
    ],
)
def test_an_argument_that_is_named_like_a_secret_is_masked_wherever_it_turns_up(command):
    masking.learn_command(shlex.split(command.replace("X", TOKEN)))
    assert mask(f"python train.py got {TOKEN}") == "python train.py got ****"


def test_arguments_that_only_sound_like_secrets_are_left():
    command = (
        "train --tokenizer gpt2 --max-new-tokens 1000 --eos-token '<|endoftext|>' --token-mixer attention "
        "--token-file secrets.txt --text-key content --use-auth-token train.py --no-token --verbose "
        "tests/test_token.py::test_a_long_name_of_a_test bash -c 'get --token $UNSET' ssh://git@host/a.git"
    )
    masking.learn_command(shlex.split(command))
    assert mask(command) == command


@pytest.mark.parametrize(
    "spell", [str, repr, ascii, json.dumps, html.escape, quote, quote_plus, shlex.quote, str.encode]
)
def test_each_spelling_of_a_secret_is_masked(spell):
    masking.learn([AWKWARD])
    assert mask(str(spell(AWKWARD))).strip("b'\"") == "****"


def test_each_line_and_each_long_piece_of_a_secret_is_masked():
    masking.learn([TOKEN, "first-line-of-a-key\r\nsecond-one\nAg=="])
    assert mask("second-one, Ag==, first-line-of-a-key") == "****, ****, ****"
    assert mask(f"'{TOKEN[:5]}...{TOKEN[-4:]}'") == "'****...****'"
    assert mask(f"{TOKEN[:8]} {TOKEN[-8:]}") == "**** ****"
    assert {mask(TOKEN[start : start + 12]) for start in range(len(TOKEN) - 11)} == {"****"}
    assert mask("hf_hub_download") == "hf_hub_download"


def test_a_short_secret_is_masked_as_a_word():
    masking.learn(["s3cr", "1", "true"])
    assert mask("s3cr 'a\\ns3cr' xs3crx 1 true") == "**** 'a\\n****' xs3crx 1 true"


def test_a_secret_is_masked_however_the_reads_of_a_pipe_fall():
    masking.learn([TOKEN, AWKWARD, "s3cr"])
    text = f"a {TOKEN} b {AWKWARD}\n'{TOKEN[:5]}...{TOKEN[-4:]}' https://me:pw@host/ s3cr s3crx {TOKEN}"
    data = text.encode()
    cuts = [[data[:at], data[at:]] for at in range(len(data))]
    for chunks in [*cuts, [bytes([byte]) for byte in data]]:
        stream = masking.Stream()
        assert "".join(map(stream.add, chunks)) + stream.add(b"", last=True) == mask(text)


def test_progress_is_not_held_back():
    masking.learn([TOKEN])
    assert masking.Stream().add(b"tests/test_it.py ....") == "tests/test_it.py ...."


def test_awkward_secrets_leave_what_the_gate_compares(tmp_path):
    result = read_result(RESULT)
    names = [result.suite, result.architecture, result.commit, result.matrix_hash, "passed", "status", "fa3"]
    masking.learn(["1", "true", "cpu", '", "', *names, result.environments[0].lock_hash])
    files.write(tmp_path / "result.json", result, files.RESULT)
    stored = read_result(tmp_path / "result.json")
    for field in ("key", "status", "commit", "matrix_hash", "counts", "kernel_calls", "generation", "gpus"):
        assert getattr(stored, field) == getattr(result, field)
    assert stored.environments[0].lock_hash == result.environments[0].lock_hash


def test_reasons_that_differ_only_in_a_secret_stay_apart():
    masking.learn([TOKEN, AWKWARD])
    result = read_result(RESULT).model_copy(update={"skip_reasons": {f"no {TOKEN}": 1, f"no {AWKWARD}": 2}})
    masked = masking.mask_record(result).skip_reasons
    assert [(reason[:7], count) for reason, count in masked.items()] == [("no ****", 1), ("no ****", 2)]


def test_what_the_matrix_shows_is_no_secret():
    masking.learn(["cpu"], public=["l0_cpu"])
    assert mask("l0_cpu on cpu") == "l0_cpu on cpu"


def test_a_junit_file_is_masked_and_keeps_its_structure(tmp_path):
    masking.learn([AWKWARD, "testsuites", "1234"])
    root = ElementTree.Element("testsuites", tests="1234", name=AWKWARD)
    root.text = f"1234 {AWKWARD}"
    files.write(tmp_path / "junit.xml", ElementTree.tostring(root), files.JUNIT)
    stored = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert (stored.tag, stored.attrib) == ("testsuites", {"tests": "1234", "name": "****"})
    assert stored.text == "**** ****"
