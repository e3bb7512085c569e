import importlib
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.training import ROOT

pytest.importorskip("diffusers")
QUICK = ["trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "model.fastpath.backend=eager"]


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")

    def main(*overrides):
        monkeypatch.setattr("sys.argv", ["stable_diffusion.py", *QUICK, *overrides])
        importlib.import_module("stable_diffusion").main()
        return capsys.readouterr().out

    return main


@pytest.fixture
def photos():
    from PIL import Image

    Path("photos").mkdir()
    for name in ("a.png", "b.JPG"):
        Image.new("RGB", (40, 50), "red").save(Path("photos", name))
    return Path("photos")


def test_it_trains_on_the_shipped_photographs_as_eager_does(run):
    printed = run("trainer.max_steps=30", "baseline_steps=8")
    first, last = map(float, re.search(r"Loss: ([\d.]+) over .*, ([\d.]+) over", printed).groups())
    assert last < first / 2
    ours, control = map(float, re.findall(r"largest ([\d.]+)%", printed))
    assert ours < 0.1 and control < 0.1
    assert Path(re.search("Loss curves: (.*)", printed)[1]).read_bytes().startswith(b"\x89PNG")
    assert all(re.search(rf"{region} +active", printed) for region in ("vae.encode", "text_encoder", "unet"))
    assert re.search(r"Step time: [\d.]+ ms with FastPath, [\d.]+ ms in eager", printed)
    assert "only a GPU has" in printed
    assert list(Path(re.search("TensorBoard log: (.*)", printed)[1]).glob("events.*"))


def test_a_disturbed_eager_run_does_not_raise_the_speed_up(run, capsys, tmp_path):
    demo = importlib.import_module("stable_diffusion")

    def logger(ms):
        return SimpleNamespace(history={"loss": [1.0]}, step_time=lambda: ms, log_dir=tmp_path, save_dir=tmp_path)

    demo.summarize(logger(100), {demo.EAGER: logger(6000), demo.CONTROL: logger(150)})
    assert "150.0 ms in eager (1.50x)" in capsys.readouterr().out


def test_it_trains_pretrained_weights_from_a_folder_on_a_folder_of_photographs(run, photos):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    diffusion = importlib.import_module("latent_diffusion")
    model, _ = diffusion.build(diffusion.model_config("tiny").model)
    torch.nn.init.constant_(model.unet.conv_out.bias, 10)
    words = Tokenizer(models.WordLevel({"?": 0, "cat": 1}, unk_token="?"))
    parts = {name: getattr(model, name) for name in ("vae", "text_encoder", "unet")}
    parts |= {"scheduler": model.schedule, "tokenizer": PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")}
    for name, part in parts.items():
        part.save_pretrained(f"weights/{name}")
    for name in "ab":
        (photos / f"{name}.txt").write_text("cat")
    printed = run("model.pretrained=weights", "data.folder=photos", "trainer.max_steps=4", "baseline_steps=0")
    assert "on 2 images" in printed and re.search("unet +active", printed)
    assert float(re.search(r"Loss: ([\d.]+)", printed)[1]) > 80  # the saved bias of 10, squared


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", b'file_name,text\na.png,"one, two"\nb.JPG,three\n'),
        ("metadata.csv", b"\xef\xbb\xbfFile_Name; Text\r\na.png;one,\xc2\xa0two\r\n;\r\nb.JPG;three\r\n"),
        (
            "metadata.jsonl",
            "\n\n".join(
                json.dumps({"file_name": n, "text": t}) for n, t in [("a.png", "one, two"), ("b.JPG", "three")]
            ).encode("utf-16"),
        ),
    ],
    ids=["csv", "spreadsheet csv", "utf-16 jsonl"],
)
def test_captions_are_read_as_people_save_them(photos, name, content):
    from examples.photographs import captioned_images

    (photos / name).write_bytes(content)
    assert [caption for _, caption in captioned_images(photos)] == ["one, two", "three"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.foldr=photos", "Did you mean 'folder'"),
        ("data.folder=photos", "a.png has no caption"),
        ("data.folder=nowhere", "not a folder"),
        ("model.name=huge", "Choose from sd, sd-small, tiny"),
        ("model.fastpath.cuda_graph=true", "Did you mean 'cuda_graphs'"),
        ("50", "looks like"),
    ],
)
def test_a_wrong_setting_is_one_clear_line(run, photos, override, message):
    with pytest.raises(SystemExit, match=message):
        run(override)
