import json
import logging
import shutil
import unicodedata
from pathlib import Path

import datasets
import pytest
from PIL import Image

from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.stable_diffusion import StableDiffusionDataModule
from lightning_hpu_recipes.stable_diffusion.samples import Samples
from tests.recipes.stable_diffusion.conftest import CAPTIONS


def images_of(folder=None, **options):
    return StableDiffusionDataModule(train_file=folder and str(folder), hold_out=0, **options).samples("train")


def read(folder=None, **options):
    images = images_of(folder, **options)
    return [(row["caption"], images.read(row["image"]).tobytes()) for row in images.table]


def move_captions(album, name, text):
    for path in album.glob("*.txt"):
        path.unlink()
    (album / name).write_text(text, encoding="utf-8", newline="")


TABLES = {
    "metadata.jsonl": "".join(json.dumps({"file_name": f"{n}.png", "text": t}) + "\n" for n, t in enumerate(CAPTIONS)),
    "Metadata.CSV": "\ufeffFile Name;Text\r\n" + "".join(f".\\{n}.png;{t}\r\n\r\n" for n, t in enumerate(CAPTIONS)),
}


@pytest.mark.parametrize("name", TABLES)
def test_captions_in_a_table_equal_captions_beside_the_images(album, name):
    expected = read(album)
    assert [caption for caption, _ in expected] == CAPTIONS
    move_captions(album, name, TABLES[name])
    assert read(album) == read(album / name) == expected


def test_columns_that_are_not_read_are_named_once(album, caplog):
    move_captions(album, "metadata.jsonl", TABLES["metadata.jsonl"])
    read(album)  # what this caches must not hide the new column
    move_captions(album, "metadata.jsonl", TABLES["metadata.jsonl"].replace("}", ', "artist": "me"}'))
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        read(album)
    assert caplog.text.count("artist") == 1


def test_a_folder_as_people_have_it(album):
    expected = read(album)
    (album / "0.png").rename(album / "0.PNG")
    (album / "1.txt").rename(album / "1.png.TXT")
    (album / "2.txt").write_bytes(b"\xef\xbb\xbfa\r\ncat\r\n")
    (album / "later").mkdir()
    for name in ("6.png", "6.txt"):
        (album / name).rename(album / "later" / name)
    for litter in ("._0.png", ".DS_Store", "Thumbs.db", "README.txt"):
        (album / litter).write_bytes(b"\0\5")
    assert read(album) == expected


def test_names_with_accents_match_however_they_are_composed(album):
    (album / "0.png").rename(album / unicodedata.normalize("NFD", "café.png"))
    move_captions(album, "list.csv", "file_name,text\ncafé.png,007\n")
    assert [caption for caption, _ in read(album / "list.csv")] == ["007"]


def test_broken_images_and_missing_captions_are_all_named(album):
    read(album)  # a good state that was cached must not hide the damage
    (album / "1.png").write_bytes((album / "1.png").read_bytes()[:200])
    (album / "2.txt").unlink()
    (album / "3.txt").write_bytes(b"\xef\xbb\xbf\r\n")
    (album / "IMG_7.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(RecipeError) as caught:
        read(album)
    broken, uncaptioned = str(caught.value).split("without a caption")
    assert "1.png is broken" in broken
    assert "IMG_7.HEIC is no image" in broken
    assert [Path(line).name for line in uncaptioned.splitlines()[1:-1]] == ["2.png", "3.png", "IMG_7.HEIC"]


def test_a_table_that_misses_an_image_or_lists_an_absent_one_is_named(album):
    move_captions(album, "metadata.csv", "file_name,text\n0.png,\n9.png,a cat\n")
    with pytest.raises(RecipeError, match=r"(?s)9\.png does not exist.*7 images without a caption:\s+\S+0\.png"):
        read(album)


def test_images_without_a_caption_can_get_one_or_be_skipped_aloud(album, caplog):
    (album / "0.txt").unlink()
    assert [caption for caption, _ in read(album, default_caption="mine")] == ["mine", *CAPTIONS[1:]]
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        assert [caption for caption, _ in read(album, skip_empty=True)] == CAPTIONS[1:]
    assert "6 images, 1 images without a caption skipped" in caplog.text


def test_a_hub_data_set_gives_what_its_folder_gives(album):
    cells = [{"bytes": (album / f"{number}.png").read_bytes(), "path": None} for number in range(7)]

    def publish(name):
        rows = datasets.Dataset.from_dict({"photo": cells, "caption": CAPTIONS}).cast_column("photo", datasets.Image())
        rows.to_parquet(f"{name}/train.parquet")
        return {"dataset_name": name, "image_column": "photo", "caption_column": "caption"}

    assert read(**publish("good")) == read(album)
    with pytest.raises(RecipeError, match="no images under 'image'"):
        read(dataset_name="good")
    cells[2]["bytes"] = b"<html>"
    with pytest.raises(RecipeError, match="bad, row 3 is no image"):
        read(**publish("bad"))


def test_a_folder_without_images_is_refused(album):
    shutil.rmtree(album)
    with pytest.raises(RecipeError, match=r"--data\.train_file.*no such folder"):
        read(album)
    album.mkdir()
    with pytest.raises(RecipeError, match="holds no images"):
        read(album)


def test_training_samples_vary_by_epoch_and_repeat_by_seed(album):
    Image.new("RGB", (64, 16)).save(album / "0.png")
    samples = Samples(images_of(album), (16, 16), 0, varies_by_epoch=True, caption_dropout=0.25, random_crop=True)

    def first_in(epoch):
        samples.set_epoch(epoch)
        sample = samples[0]
        return sample["seed"], sample["caption"], sample["framing"][3].item()

    seeds, captions, lefts = zip(*map(first_in, range(200)), strict=True)
    assert first_in(3) == (seeds[3], captions[3], lefts[3])
    assert len(set(seeds)) == 200
    assert captions.count("") == pytest.approx(50, abs=15)
    assert 30 < len(set(lefts)) <= 49


@pytest.mark.parametrize(
    "options",
    [{"cache_latents": True, "random_flip": True}, {"prompt": " "}, {"prompt": "a", "predict_file": "prompts.txt"}],
)
def test_options_that_cannot_be_honoured_are_refused(options):
    with pytest.raises(RecipeError, match="--data"):
        StableDiffusionDataModule(**options)
