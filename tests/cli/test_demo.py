import re
import shutil

import pytest
import torch
from tiny_llama import chat_checkpoint

from prefixattn.cli import demo
from prefixattn.cli.main import main
from prefixattn.model import Engine, prepare_step

TEXT = "The ferry leaves at nine.\nIt returns at five, if the café has closed.\n" * 3


@pytest.fixture
def run(tmp_path, capsys):
    """Runs the demo on a tiny model and, if given, a document with these bytes."""

    def run(contents=None, *options):
        arguments = ["demo", "--model", chat_checkpoint(), "--max-new-tokens", "3", *options]
        if contents is not None:
            (tmp_path / "document.txt").write_bytes(contents)
            arguments += ["--document", str(tmp_path / "document.txt")]
        capsys.readouterr()
        return main(arguments), *capsys.readouterr()

    return run


def token_counts(out):
    return [tuple(map(int, pair)) for pair in re.findall(r"(\d+) cached and (\d+) fresh", out.replace(",", ""))]


def test_the_default_document_gives_a_long_hit_that_equals_its_miss(run):
    status, out, _ = run()
    first, hit, miss = token_counts(out)
    assert status == 0 and "identical, bit for bit" in out and "Time to first token" in out
    assert first[0] == miss[0] == 0 and hit[0] >= 2000 and sum(hit) == miss[1]


def test_the_handbook_is_repeated_to_fill_a_gpus_context():
    engine = Engine.from_pretrained(chat_checkpoint())
    assert 3000 < len(engine.encode(demo._repeat(engine, TEXT))) < 3800


def test_a_hit_that_differs_is_a_failure(run, monkeypatch):
    def copy_wrongly(caches, spans):
        index = prepare_step(caches, spans)
        for lease, start, _ in spans:
            if lease.copy and start == lease.cached:
                caches[:, :, lease.copy.target] = 1
        return index

    monkeypatch.setattr("prefixattn.model.engine.runner.prepare_step", copy_wrongly)
    status, out, _ = run(TEXT.encode())
    assert status == 1 and "DIFFERENT" in out


def test_a_byte_order_mark_and_crlf_read_like_clean_text(run):
    outs = [run(contents)[1] for contents in (TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig"))]
    assert len(token_counts(outs[0])) == 3 and token_counts(outs[0]) == token_counts(outs[1])
    assert re.findall("Answer.*", outs[0]) == re.findall("Answer.*", outs[1])


def test_a_model_with_no_chat_template_takes_plain_text(run, tmp_path):
    base = shutil.copytree(chat_checkpoint(), tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    status, out, _ = run(TEXT.encode(), "--model", str(base), "--questions", "When?", "Why?")
    assert status == 0 and "Why?" in out


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (TEXT.encode("latin-1"), [], "document.txt is not UTF-8"),
        (TEXT.encode("utf-16"), [], "document.txt is not UTF-8"),
        (b"\xef\xbb\xbf \r\n", [], "document.txt is empty"),
        (b"word " * 5000, [], "context holds 4,096"),
        (b"x" * (demo.MAX_CHARACTERS + 1), [], "document.txt is too long"),
        (None, ["--document", "absent.txt"], "absent.txt"),
        (None, ["--model", "/absent/folder"], "/absent/folder is not a folder"),
        (None, ["--max-new-tokens", "0"], "--max-new-tokens must be"),
        (None, ["--device", "abacus"], "device must be"),
    ],
    ids=["latin-1", "utf-16", "empty", "long", "vast", "absent", "model", "tokens", "device"],
)
def test_bad_input_gets_one_line(contents, options, message, run):
    status, _, err = run(contents, *options)
    assert status == 2 and message in err and err.count("\n") == 1


@pytest.mark.gpu
def test_the_gpu_kernels_give_a_hit_that_equals_its_miss(run, device):
    """On the Hopper kernel, where there is one."""
    status, out, _ = run(TEXT.encode(), "--device", str(device), "--model", chat_checkpoint(head_dim=64))
    kernel = "hopper" if torch.cuda.get_device_capability(device) == (9, 0) else "triton"
    assert status == 0 and f"Running on {device} in torch.bfloat16, with the '{kernel}' back end" in out
    assert "identical, bit for bit" in out and token_counts(out)[1][0] > 60
