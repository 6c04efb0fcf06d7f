"""Prints a photo's five likeliest ImageNet classes: `python examples/classify.py PHOTO`.

Run it inside the checkout, with pillow installed. It builds what it needs first.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from buildtc.runtime import load

MODEL, CLASSES = "//models:mobilenet", "//models:imagenet_classes"
CLASSES_FILE = Path(__file__).resolve().parents[1] / "buildtc-out/models/imagenet_classes/config.json"

# The preprocessing that timm publishes for these weights.
SHORT_SIDE, CROP = 256, 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def read_photo(path: Path) -> NDArray[np.float32]:
    """The photo's upright, normalised centre, shaped [1, 3, 224, 224]."""
    with Image.open(path) as file:
        upright = ImageOps.exif_transpose(file).convert("RGBA")
    photo = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    width, height = (side * SHORT_SIDE // min(photo.size) for side in photo.size)
    left, top = round((width - CROP) / 2), round((height - CROP) / 2)
    centre = photo.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + CROP, top + CROP))
    pixels = (np.asarray(centre, np.float32) / 255 - MEAN) / DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[np.newaxis], np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    try:
        pixels = read_photo(parser.parse_args().photo)
    except OSError as error:
        parser.error(str(error))

    if status := subprocess.call([sys.executable, "-m", "buildtc", "build", MODEL, CLASSES]):
        sys.exit(status)
    logits = load(MODEL).run({"input": pixels})["output"][0]

    odds = np.exp(logits - logits.max())
    names = json.loads(CLASSES_FILE.read_bytes())["id2label"]
    for index in np.argsort(-logits)[:5]:
        print(f"{odds[index] / odds.sum():6.1%}  {names[str(index)]}")


if __name__ == "__main__":
    main()
