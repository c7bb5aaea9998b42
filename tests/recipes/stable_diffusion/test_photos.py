import io
import random
import struct
import zlib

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


def turned(image, kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone held upright saves it
    return saved(image.rotate(90, expand=True), kind, exif=exif)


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


def with_swapped_primaries(image):
    swapped = profile("sRGB").replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    return saved(image, icc_profile=swapped)


def linear_grey_profile():
    curve = b"curv" + bytes(8)
    body = struct.pack(">I4sII", 1, b"kTRC", 144, len(curve)) + curve
    return struct.pack(">I", 128 + len(body)) + profile("sRGB")[4:128].replace(b"RGB ", b"GRAY") + body


def deep_with_transparency():
    """Older releases of Pillow cannot write it."""
    png, chunk = saved(grey(50 * 257, 9, np.uint16)), b"tRNS\0\x09"
    return png[:33] + struct.pack(">I6sI", 2, chunk, zlib.crc32(chunk)) + png[33:]


def unsigned(tiff):
    """Pillow writes 32 bits only with a sign."""
    return tiff.replace(struct.pack("<HHIH", 339, 3, 1, 2), struct.pack("<HHIH", 339, 3, 1, 1))


GREYS = (50,) * 3, (200,) * 3
PHOTOS = {
    "exif": (lambda: turned(flag(), "JPEG"), RED, BLUE),
    "cmyk": (lambda: saved(flag().convert("CMYK"), "JPEG"), RED, BLUE),
    "alpha": (half_transparent, RED, WHITE),
    "palette": (palette_with_transparency, RED, WHITE),
    "grey": (lambda: saved(grey(50, 200, np.uint8)), (50,) * 3, (200,) * 3),
    "16-bit": (lambda: saved(grey(50 * 257, 200 * 257, np.uint16)), (50,) * 3, (200,) * 3),
    "16-bit, transparent": (deep_with_transparency, (50,) * 3, WHITE),
    "16-bit TIFF": (lambda: saved(grey(50 * 257, 200 * 257, ">u2"), "TIFF"), *GREYS),
    "16-bit scan": (lambda: saved(grey(205 * 257, 55 * 257, np.uint16), "TIFF", tiffinfo={262: 0}), *GREYS),
    "32-bit": (lambda: saved(grey(50 << 23, 200 << 23, np.int32), "TIFF"), *GREYS),
    "32-bit unsigned": (lambda: unsigned(saved(grey(50 << 24, (200 - 256) << 24, np.int32), "TIFF")), *GREYS),
    "float": (lambda: saved(grey(50 / 255, 200 / 255, np.float32), "TIFF"), *GREYS),
    "float, sharpened": (lambda: saved(grey(-0.01, 1.01, np.float32), "TIFF"), (0,) * 3, WHITE),
    "float, turned": (lambda: turned(grey(50 / 255, 200 / 255, np.float32), "TIFF"), *GREYS),
    "cmyk TIFF": (lambda: turned(flag().convert("CMYK"), "TIFF"), RED, BLUE),
    "profile": (lambda: with_swapped_primaries(flag()), BLUE, RED),
    "palette's profile": (lambda: with_swapped_primaries(flag().quantize(2)), BLUE, RED),
    "grey profile": (lambda: saved(grey(8, 147, np.uint8), icc_profile=linear_grey_profile()), *GREYS),
    "leftover profile": (lambda: saved(grey(50, 200, np.uint8), icc_profile=profile("sRGB")), (50,) * 3, (200,) * 3),
}


@pytest.mark.parametrize("kind", PHOTOS)
def test_a_photo_is_read_as_a_viewer_shows_it(kind):
    make, left, right = PHOTOS[kind]
    image = read_photo(make(), kind)
    assert (image.mode, image.size) == ("RGB", (48, 32))
    np.testing.assert_allclose([image.getpixel((8, 16)), image.getpixel((40, 16))], [left, right], atol=3)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, 255, "f4"), (-1, 1, "f4"), (0, np.nan, "f4"), (0, 255, "u2"), (0, 4095, "u2"), (0, 65535, "i4")],
)
def test_a_range_that_the_type_does_not_explain_is_refused(low, high, dtype):
    with pytest.raises(RecipeError, match=rf"^scan has \S+ values from \S+ to {high}, .* range is unclear"):
        read_photo(saved(grey(low, high, dtype), "TIFF"), "scan")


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
