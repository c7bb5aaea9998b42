"""Images as people have them become upright sRGB tensors of one size."""

import io
from collections.abc import Mapping
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, TiffImagePlugin
from torch import Tensor

from ..common.errors import RecipeError

_SRGB = ImageCms.createProfile("sRGB")
_OVERSHOOT = 0.05  # of white; scaling and sharpening leave as much
_MODES = {"GRAY": "L", "RGB": "RGB", "CMYK": "CMYK"}  # by a profile's colour space


def read_photo(source: Path | bytes, name: str) -> Image.Image:
    """What a viewer shows: turned by its EXIF tag, in its colour profile, and on white where it is transparent."""
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as saved:
            upright = ImageOps.exif_transpose(saved)
            is_deep = saved.mode.startswith(("I", "F"))  # `convert` would clip these to black or white
            shown = _in_bytes(upright, getattr(saved, "tag_v2", {}), name) if is_deep else upright
            return _as_shown(shown, saved.info.get("icc_profile"))
    except RecipeError:
        raise
    except FileNotFoundError:
        raise RecipeError(f"{name} does not exist") from None
    except Image.UnidentifiedImageError:
        raise RecipeError(f"{name} is no image that Pillow can read; save it as JPEG or PNG") from None
    # Pillow's decoders report damage under all of these.
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError, ImageCms.PyCMSError) as error:
        raise RecipeError(f"{name} is broken ({error})") from None


def _in_bytes(image: Image.Image, tags: Mapping[int, Any], name: str) -> Image.Image:
    """Scale grey of more than 8 bits to bytes. White is 1 in floating point, and else the type's largest number."""
    values, bits = np.asarray(image), tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    if image.mode == "F":
        kind, white, dimmest = "floating-point", 1, 0
    else:
        is_signed = tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 2
        values = values if is_signed else values.astype(np.uint32)  # Pillow holds 32 bits with a sign
        # What stays this dark is more likely of fewer bits, such as a sensor's 12 in a file of 16.
        kind, white, dimmest = f"{bits}-bit", 2 ** (bits - is_signed) - 1, 2 ** (bits - 4)
    low, high = float(values.min()), float(values.max())
    if not -_OVERSHOOT * white <= low <= high <= (1 + _OVERSHOOT) * white or 0 < high < dimmest:
        raise RecipeError(
            f"{name} has {kind} values from {low:g} to {high:g}, where black is 0 and white {white:,}, so its range is"
            " unclear; scale it to that range, or save it with 8 bits"
        )
    levels = (values / white).clip(0, 1)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # a scan's, in which 0 is white
        levels = 1 - levels
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 1
    return Image.fromarray((levels * 255).round().astype(np.uint8))


def _as_shown(image: Image.Image, profile: bytes | None) -> Image.Image:
    mode = {"1": "L", "LA": "L", "P": "RGB", "PA": "RGB", "RGBA": "RGB"}.get(image.mode, image.mode)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if profile:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # Editors leave a profile of another colour space behind when they convert an image. Viewers ignore it.
        if _MODES.get(source.profile.xcolor_space.strip()) == mode:
            image = ImageCms.profileToProfile(image.convert(mode), source, _SRGB, outputMode="RGB") or image
    return image.convert("RGB")


def frame(
    image: Image.Image, size: tuple[int, int], *, crop: Random | None = None, flip: bool = False
) -> tuple[Tensor, Tensor]:
    """Scale the image to cover `size`, and cut out the middle, or a part that `crop` draws.

    Returns bytes of shape [3, height, width], and the six numbers by which SDXL learns how the image was framed.
    """
    height, width = size
    scale = max(height / image.height, width / image.width)
    spare = round(image.height * scale) - height, round(image.width * scale) - width
    top, left = (room // 2 if crop is None else crop.randint(0, room) for room in spare)
    # Only that part is scaled: the whole of a thin strip could be of any size.
    start = spare[1] - left if flip else left
    down, across = image.height / (height + spare[0]), image.width / (width + spare[1])
    right, bottom = min((start + width) * across, image.width), min((top + height) * down, image.height)
    framed = image.resize((width, height), Image.Resampling.LANCZOS, (start * across, top * down, right, bottom))
    framed = ImageOps.mirror(framed) if flip else framed
    pixels = torch.from_numpy(np.array(framed)).permute(2, 0, 1).contiguous()
    return pixels, torch.tensor([image.height, image.width, top, left, height, width])
