"""Every command and code block of the guides, read from the Markdown and run on tiny stand-ins for the user's files."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from samples import picture, synthetic_logits, write_images
from torchvision.transforms.functional import normalize, to_tensor

from layerlens.cli import app

ROOT = Path(__file__).parents[1]
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
CLASSES = ["airplane", "bird", "cat"]
# The only changes to what the guides say: small models that need no download, and less of everything.
SMALLER = {
    "extract resnet18 ": "extract test_resnet ",
    "resnet50.tv_in1k ": "resnet18 --weights untrained.pt --image-size 32 ",
    "--image-size 128": "--image-size 32 --taps layer1,pool",
    "--recipe paper": "--recipe paper --epochs 1 --limit 40",
    "analyze timeline": "analyze timeline --only decisions",
    "analyze small medium": "analyze small medium --only policies",
    "train msdnet-medium": "train vit-small",
    "layerlens figures": "layerlens figures --format png",
}


def run(line):
    for written, smaller in SMALLER.items():
        line = line.replace(written, smaller)
    program, *arguments = shlex.split(line, comments=True)
    if program == "pip":
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert set(re.fullmatch(r"\.\[(.*)\]", arguments[1])[1].split(",")) <= extras.keys()
    else:
        assert program == "layerlens"
        assert not app(arguments, standalone_mode=False)


@pytest.fixture(scope="module")
def image_files(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("guide"), np.random.default_rng(0)
    write_images(folder / "data/train", CLASSES, 20, random)
    write_images(folder / "data/test", CLASSES, 30, random)
    shutil.copytree(folder / "data/test/cat", folder / "new-images")
    torch.manual_seed(0)
    model, labels = timm.create_model("test_resnet", num_classes=3), torch.arange(48) % 3
    pixels = torch.stack([to_tensor(picture(label, random)) for label in labels.tolist()])
    inputs = normalize(pixels, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    torch.save(model.state_dict(), folder / "model.pt")
    return folder


@pytest.fixture
def image_model(image_files):
    shutil.copytree(image_files, ".", dirs_exist_ok=True)


@pytest.fixture
def serving(image_model):
    pytest.importorskip("onnxruntime")
    run("layerlens extract test_resnet data -o run --weights model.pt --image-size 128 --crop 1")


@pytest.fixture
def text_classifier():
    import tiny_transformers

    # A local folder comes before the hub.
    tiny_transformers.save("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert")
    texts = tiny_transformers.reviews(260)[["text"]].drop_duplicates()
    texts[:100].to_csv("train.csv", index=False)
    texts[100:].to_csv("recent.csv", index=False)
    Path("new.txt").write_text("good w1\nbad w2 w3\n")


@pytest.fixture
def logits():
    values, labels = synthetic_logits(layers=3)
    np.savez("logits.npz", logits=values, labels=labels, cost=[1, 2, 4])
    table = pd.DataFrame(values[-1]).add_prefix("logit_").assign(label=labels)
    table.to_csv("scores.csv", index=False)
    table.assign(patient=table.index // 2, hospital=table.index // 300).to_csv("scans.csv", index=False)


@pytest.fixture
def papers(image_files):
    shutil.copytree(image_files / "data", "cifar10")
    torch.manual_seed(0)
    torch.save(timm.create_model("resnet18").state_dict(), "untrained.pt")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("layerlens.cli.allocator.platform.libc_ver", lambda: ("", ""))


def follow(guide):
    """Runs its blocks in order, and returns their variables. A block that starts with `# name.py` is that file."""
    blocks, variables = re.findall(r"^```(\w*)\n(.*?)^```", guide.read_text(), re.DOTALL | re.MULTILINE), {}
    assert {"sh"} <= {language for language, _ in blocks} <= {"sh", "python", "text"}
    for language, code in blocks:
        if language == "sh":
            for line in code.splitlines():
                run(line)
        elif language == "python" and (file := re.match(r"# (\w+\.py)\n", code)):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(compile(code, guide.name, "exec"), variables)
    return variables


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_runs_and_leaves_the_files_that_it_names(guide, request):
    """The fixture with the guide's name makes the files that its reader brings."""
    request.getfixturevalue(guide.stem.replace("-", "_"))
    variables = follow(guide)
    named = re.findall(r"(\w+\.(?:csv|html|json|onnx|parquet|pdf|tex))(?:`|$)", guide.read_text(), re.MULTILINE)
    assert {name.replace(".pdf", ".png") for name in named} <= {file.name for file in Path().rglob("*")}
    if guide.stem == "serving":
        predicted = pd.read_parquet("predictions.parquet").set_index("sample_id")
        predicted = predicted.loc[[file.name for file in variables["files"]]]
        np.testing.assert_allclose(variables["confidence"], predicted["confidence"], atol=0.02)


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_manuals_links_lead_somewhere_and_the_readme_lists_every_page():
    pages, broken = sorted((ROOT / "docs").rglob("*.md")), []
    for page in (ROOT / "README.md", *pages):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in headings(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in pages if f"({page.relative_to(ROOT).as_posix()})" not in readme]
