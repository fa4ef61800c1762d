import ast
import html
import re

import pytest
from huggingface_hub import metadata_load
from markdown_it import MarkdownIt

from trainer.publish.card import write_model_card


def parts(run):
    path = write_model_card(run.path)
    body = path.read_text("utf-8").split("\n---\n", 1)[1]
    markdown = MarkdownIt("commonmark").enable("table")
    (snippet,) = [token.content for token in markdown.parse(body) if token.type == "fence"]
    strings = [node.value for node in ast.walk(ast.parse(snippet)) if isinstance(node, ast.Constant)]
    return metadata_load(path), markdown.render(body), strings


def test_the_card_names_base_trigger_and_newest_samples(run):
    run.samples(0, ["old"])
    run.samples(1000, ["sks dog in a bucket"])
    front, page, strings = parts(run)
    assert front["base_model"] == "black-forest-labs/FLUX.1-dev"
    assert front["instance_prompt"] == "a photo of sks dog"
    assert front["widget"] == [{"text": "sks dog in a bucket", "output": {"url": "samples/step-001000/00-0.png"}}]
    assert "<code>a photo of sks dog</code>" in page
    assert {"black-forest-labs/FLUX.1-dev", "sks dog in a bucket"} <= set(strings)


def test_prompts_stay_text_in_front_matter_markdown_and_python(run):
    run.samples(0, ["plain"])
    plain_tags = re.findall(r"<(\w+)", parts(run)[1])
    run.recipe(prompt=run.awkward, prior={"prompt": run.awkward})
    run.samples(1000, [run.awkward])
    front, page, strings = parts(run)
    assert front["instance_prompt"] == front["widget"][0]["text"] == run.awkward
    assert run.awkward in strings
    assert re.findall(r"<(\w+)", page) == plain_tags
    assert html.unescape(page).count(" ".join(run.awkward.split())) == 3


@pytest.mark.parametrize("model", ["/home/alice/flux", "alice/flux", "alice.safetensors", r"C:\alice\flux", "~/alice"])
def test_the_card_holds_no_local_path_or_token(run, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "alice/flux").mkdir(parents=True)
    run.recipe(model=model, base={"vae": model})
    run.samples(0, ["dog hf_" + "k" * 34])
    text = write_model_card(run.path).read_text("utf-8")
    assert [secret for secret in ("alice", str(tmp_path), "kkkk", "base_model") if secret in text] == []
