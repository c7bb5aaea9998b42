import io
import random

import numpy as np
import pytest
from PIL import Image, ImageCms

from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.stable_diffusion.photos import frame, read_photo

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def flag():
    """48 by 32: red on the left, blue on the right."""
    image = Image.new("RGB", (48, 32), RED)
    image.paste(BLUE, (24, 0, 48, 32))
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone held upright saves it
    return saved(flag().rotate(90, expand=True), "JPEG", exif=exif)


def half_transparent():
    image = flag().convert("RGBA")
    image.paste((0, 0, 0, 0), (24, 0, 48, 32))
    return saved(image)


def palette_with_transparency():
    image = flag().quantize(2)
    return saved(image, "GIF", transparency=image.getpixel((40, 0)))


def grey(left, right, dtype):
    return Image.fromarray(np.tile(np.repeat([left, right], 24), (32, 1)).astype(dtype))


def profile(space):
    return ImageCms.ImageCmsProfile(ImageCms.createProfile(space)).tobytes()


def with_swapped_primaries():
    swapped = profile("sRGB").replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    return saved(flag(), icc_profile=swapped)


PHOTOS = {
    "exif": (turned, RED, BLUE),
    "cmyk": (lambda: saved(flag().convert("CMYK"), "JPEG"), RED, BLUE),
    "alpha": (half_transparent, RED, WHITE),
    "palette": (palette_with_transparency, RED, WHITE),
    "grey": (lambda: saved(grey(50, 200, np.uint8)), (50,) * 3, (200,) * 3),
    "16-bit": (lambda: saved(grey(50 * 257, 200 * 257, np.uint16)), (50,) * 3, (200,) * 3),
    "profile": (with_swapped_primaries, BLUE, RED),
    "leftover profile": (lambda: saved(grey(50, 200, np.uint8), icc_profile=profile("sRGB")), (50,) * 3, (200,) * 3),
}


@pytest.mark.parametrize("kind", PHOTOS)
def test_a_photo_is_read_as_a_viewer_shows_it(kind):
    make, left, right = PHOTOS[kind]
    image = read_photo(make(), kind)
    assert (image.mode, image.size) == ("RGB", (48, 32))
    np.testing.assert_allclose([image.getpixel((8, 16)), image.getpixel((40, 16))], [left, right], atol=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_cut_off_file_is_named(kind):
    whole = saved(Image.effect_noise((64, 64), 50), kind)
    for length in (0, 20, len(whole) // 2):
        with pytest.raises(RecipeError, match=r"^holiday is (broken|no image)"):
            read_photo(whole[:length], "holiday")


def test_framing_keeps_the_proportions_and_reports_the_crop():
    pixels, framing = frame(flag(), (16, 16))
    assert framing.tolist() == [32, 48, 0, 4, 16, 16]
    assert (tuple(pixels[:, 8, 2]), tuple(pixels[:, 8, 13])) == (RED, BLUE)
    assert tuple(frame(flag(), (16, 16), flip=True)[0][:, 8, 2]) == BLUE


def test_any_image_fills_any_frame_without_a_border():
    chance = random.Random(0)
    for _ in range(200):
        image = Image.new("RGB", (chance.randint(1, 90), chance.randint(1, 90)), WHITE)
        size = 8 * chance.randint(1, 4), 8 * chance.randint(1, 4)
        pixels, _ = frame(image, size, crop=chance.choice([None, chance]))
        assert pixels.shape == (3, *size)
        assert pixels.min() == 255
