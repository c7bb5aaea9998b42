"""Images as people have them become upright sRGB tensors of one size."""

import io
from pathlib import Path
from random import Random

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from ..common.errors import RecipeError

_SRGB = ImageCms.createProfile("sRGB")


def read_photo(source: Path | bytes, name: str) -> Image.Image:
    """What a viewer shows: turned by its EXIF tag, in its colour profile, and on white where it is transparent."""
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as saved:
            return _as_shown(ImageOps.exif_transpose(saved))
    except FileNotFoundError:
        raise RecipeError(f"{name} does not exist") from None
    except Image.UnidentifiedImageError:
        raise RecipeError(f"{name} is no image that Pillow can read; save it as JPEG or PNG") from None
    # Pillow's decoders report damage under all of these.
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError, ImageCms.PyCMSError) as error:
        raise RecipeError(f"{name} is broken ({error})") from None


def _as_shown(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # Editors leave a profile of another colour space behind when they convert an image. Viewers ignore it.
        if source.profile.xcolor_space.strip() == image.mode:
            image = ImageCms.profileToProfile(image, source, _SRGB, outputMode="RGB") or image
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
