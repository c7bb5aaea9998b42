import numpy as np
import pytest
from PIL import Image

from tests.recipes.stable_diffusion.pipelines import tiny

CAPTIONS = ["a red cat", "a blue dog", "a cat", "a dog", "a red cat", "a blue cat", "a red dog"]


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny pipeline, by family."""
    root = tmp_path_factory.mktemp("pipelines")
    for family in ("sd", "sd2", "sdxl", "sd3"):
        tiny(family).save_pretrained(root / family)
    return lambda family: str(root / family)


@pytest.fixture
def album(tmp_path):
    """Seven photos of mixed sizes, each with its caption beside it."""
    folder, noise = tmp_path / "album", np.random.default_rng(0)
    folder.mkdir()
    for number, caption in enumerate(CAPTIONS):
        pixels = noise.integers(256, size=(16 + number, 30 - 2 * number, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(caption)
    return folder
