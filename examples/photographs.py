"""Images with captions, from a folder or from scikit-image."""

import codecs
import csv
import io
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
# The captions are model-written. scikit-image's documentation credits the photographers.
SHIPPED = {
    "astronaut.png": "an astronaut in an orange suit in front of a flag",
    "chelsea.png": "the face of a tabby cat",
    "coffee.png": "a cup of coffee on a red saucer",
    "rocket.jpg": "a rocket on its launch pad at dusk",
    "motorcycle_left.png": "a red motorcycle in a garage",
    "hubble_deep_field.jpg": "galaxies in deep space",
    "camera.png": "a man behind a camera on a tripod, in black and white",
    "coins.png": "rows of ancient coins, in black and white",
}


def shipped_photographs() -> list[tuple[Path, str]]:
    from skimage.data import data_dir

    return [(Path(data_dir) / name, caption) for name, caption in SHIPPED.items() if (Path(data_dir) / name).exists()]


def captioned_images(folder: Path) -> list[tuple[Path, str]]:
    """A caption is in ``metadata.jsonl`` or ``metadata.csv`` (file_name, text), or in a .txt beside the image."""
    if not folder.is_dir():
        raise ValueError(f"data.folder: {folder} is not a folder.")
    found = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    images = sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    if not images:
        raise ValueError(f"data.folder: {folder} holds no {', '.join(SUFFIXES)} file.")
    listed = _listed_captions(folder)
    pairs = []
    for image in images:
        beside = image.with_suffix(".txt")
        caption = _read_text(beside) if image not in listed and beside.exists() else listed.get(image)
        if caption is None:
            raise ValueError(f"{image} has no caption. Add {beside.name}, or a row to metadata.jsonl or metadata.csv.")
        try:
            Image.open(image).close()
        except UnidentifiedImageError:
            raise ValueError(f"{image} is not a readable image. Remove or replace it.") from None
        pairs.append((image, " ".join(caption.split())))
    return pairs


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8. Save it again as UTF-8.") from None


def _listed_captions(folder: Path) -> dict[Path, str]:
    path = next((path for path in (folder / "metadata.jsonl", folder / "metadata.csv") if path.exists()), None)
    if path is None:
        return {}
    text = _read_text(path).strip()
    try:
        if path.suffix == ".csv":
            delimiter = max(",;\t", key=text.partition("\n")[0].count)
            rows = list(csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True))
        else:
            rows = [json.loads(line) for line in text.split("\n") if line.strip()]
        rows = [{key.strip().lower(): value for key, value in row.items()} for row in rows if any(row.values())]
        return {folder / row["file_name"].strip().replace("\\", "/"): row["text"].strip() for row in rows}
    except (ValueError, KeyError, AttributeError, csv.Error) as error:
        raise ValueError(
            f"{path} needs one record a line with file_name and text, and quotes around a text with commas ({error!r})."
        ) from None


class Crops(torch.utils.data.Dataset):
    """Random square crops, scaled to [-1, 1]. Item ``i`` depends only on ``i`` and the seed."""

    def __init__(
        self, pairs: list[tuple[Path, str]], tokenize: Callable[[str], Tensor], size: int, length: int, seed: int
    ) -> None:
        self.pairs, self.tokenize, self.size, self.length, self.seed = pairs, tokenize, size, length, seed

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        epoch, place = divmod(index, len(self.pairs))
        path, caption = self.pairs[np.random.default_rng([self.seed, epoch]).permutation(len(self.pairs))[place]]
        draw = np.random.default_rng([self.seed, epoch, place]).random(3)
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
        side = min(image.size) * (0.7 + 0.3 * draw[0])
        left, top = (image.width - side) * draw[1], (image.height - side) * draw[2]
        crop = image.resize((self.size, self.size), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        pixels = torch.from_numpy(np.array(crop)).permute(2, 0, 1).contiguous()
        return {"image": pixels / 127.5 - 1, "tokens": self.tokenize(caption)}
