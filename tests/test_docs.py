import re

import pytest

from support.experts import tiny_mixture
from support.kv import write_codebooks
from support.models import tiny_model
from support.processes import ROOT
from support.tokenizer import tiny_tokenizer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_run(code, tmp_path, monkeypatch, own_accelerate_state):
    for package in ("trl", "datasets"):
        if re.search(rf"^(import|from) .*\b{package}\b", code, re.MULTILINE):
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    model = tiny_model()
    model.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder of that name spares the download
    tiny_tokenizer().save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny_mixture("granitemoe").save_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    write_codebooks(tmp_path / "kv.safetensors", model)
    exec(code, names := {})
    assert "model" in names or "layer" in names


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^.*&& pytest.*$", PAGES[0].read_text("utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text("utf-8").splitlines()
