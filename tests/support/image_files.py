"""Image files in every mode that Pillow opens, each with the picture that a viewer shows for it."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

_RANDOM = np.random.RandomState(0)
DEEP = _RANDOM.randint(2**16, size=(16, 24, 4)).astype(np.uint16)
RGBA = (DEEP >> 8).astype(np.uint8)
RGB, GREY, ALPHA = RGBA[..., :3], RGBA[..., 0], RGBA[..., 3]
PICTURE = Image.fromarray(RGB)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png(samples, bits=16, key=None):
    """Pillow writes neither 16-bit colour nor 4-bit grey."""
    height, width, bands = np.atleast_3d(samples).shape
    rows = samples.astype(">u2") if bits == 16 else (samples[:, ::2] << 4 | samples[:, 1::2]).astype(np.uint8)
    chunks = [(b"IHDR", struct.pack(">2I5B", width, height, bits, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 0, 0, 0))]
    chunks += [] if key is None else [(b"tRNS", np.array(key, ">u2").tobytes())]
    chunks += [(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))), (b"IEND", b"")]
    framed = (struct.pack(">I", len(b)) + name + b + struct.pack(">I", zlib.crc32(name + b)) for name, b in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(samples, order="<", *, deflate=False, tags=()):
    """A TIFF of one strip, whose every tag is one short."""
    height, width, bands = np.atleast_3d(samples).shape
    strip = samples.astype(samples.dtype.newbyteorder(order)).tobytes()
    strip = zlib.compress(strip) if deflate else strip
    values = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 8 if deflate else 1, 262: 2 if bands > 2 else 1}
    values |= {273: 8, 277: bands, 278: height, 279: len(strip)} | ({338: 2} if bands in (2, 4) else {}) | dict(tags)
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, values[tag], 0) for tag in sorted(values))
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return header + strip + struct.pack(f"{order}H", len(values)) + entries + bytes(4)


def with_pyramid():
    small = PICTURE.resize((6, 4))
    small.encoderinfo = {"tiffinfo": {254: 1}}
    return saved(PICTURE, "TIFF", save_all=True, append_images=[small])


def _turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def _keyed(samples, pixels):
    """The first pixel's value is the transparent one."""
    opaque = (np.atleast_3d(samples) != samples[0, 0]).any(axis=-1)
    return np.dstack([pixels, opaque * np.uint8(255)])


def files_as_pillow_opens_them():
    """Those that a family's own processor gets right when it is given the opened file."""
    layered, palette = Image.fromarray(RGBA), PICTURE.quantize(16)
    files = {mode: saved(PICTURE.convert(mode)) for mode in ("1", "L", "P", "RGB", "RGBA")}
    files |= {f"{mode} TIFF": saved(PICTURE.convert(mode), "TIFF") for mode in ("CMYK", "YCbCr", "LAB")}
    files |= {f"alpha {kind}": saved(layered, kind) for kind in ("PNG", "WEBP", "TIFF", "AVIF")}
    return files | {
        "CMYK JPEG": saved(PICTURE.convert("CMYK"), "JPEG"),
        "BMP": saved(PICTURE, "BMP"),
        "LA": saved(layered.convert("LA")),
        "PA": saved(layered.convert("PA"), "TIFF"),
        "premultiplied": tiff(np.asarray(layered.convert("RGBa")), tags={338: 1}),
        "tRNS 1": saved(PICTURE.convert("1"), transparency=0),
        "tRNS L": saved(Image.fromarray(GREY), transparency=int(GREY[0, 0])),
        "tRNS RGB": saved(PICTURE, transparency=tuple(RGB[0, 0].tolist())),
        "tRNS index": saved(palette, transparency=3),
        "tRNS alphas": saved(palette, transparency=bytes(range(0, 256, 16))),
        "GIF": saved(palette, "GIF", transparency=3),
        "MPO": saved(PICTURE, "MPO", save_all=True, append_images=[PICTURE.resize((6, 4))], exif=_turned(6)),
        "pyramid": with_pyramid(),
        "turned alpha": saved(layered, exif=_turned(8)),
        "turned TIFF": saved(PICTURE, "TIFF", exif=_turned(6)),
        **{f"turn {number}": saved(PICTURE, "JPEG", exif=_turned(number)) for number in range(9)},
    }


def files_with_their_pixels():
    """Those that Pillow alone gets wrong, or may, with their 8-bit pixels."""
    grey, colour, nibbles = DEEP[..., 0], DEEP[..., :3], GREY >> 4
    keyed = colour.copy()
    keyed[0, 1] = keyed[0, 0] ^ 1  # It differs from the key in the low bytes alone.
    files = {
        "16-bit grey": (png(grey), GREY),
        "16-bit grey and alpha": (png(DEEP[..., ::3]), RGBA[..., ::3]),
        "16-bit RGB": (png(colour), RGB),
        "16-bit RGBA": (png(DEEP), RGBA),
        "12 bits in 16, grey": (png(grey >> 4), GREY),
        "12 bits in 16, RGB": (png(colour >> 4), RGB),
        "12 bits in 16, RGBA": (png(DEEP >> 4), RGBA),
        "12 bits in 16, full alpha": (png(np.dstack([colour >> 4, DEEP[..., 3]])), RGBA),
        "8 bits in 16": (png(GREY), GREY),
        "tRNS 16-bit grey": (png(grey, key=grey[0, 0]), _keyed(grey, GREY)),
        "tRNS 16-bit RGB": (png(keyed, key=keyed[0, 0]), _keyed(keyed, (keyed >> 8).astype(np.uint8))),
        "tRNS 4-bit grey": (png(nibbles, 4, key=nibbles[0, 0]), _keyed(nibbles, nibbles * 17)),
        "turned 16 bits": (saved(Image.fromarray(grey), exif=_turned(6)), np.rot90(GREY, -1)),
        "turned 16-bit TIFF": (tiff(colour >> 4, tags={274: 6}), np.rot90(RGB, -1)),
        "white is zero": (tiff(grey, tags={262: 0}), 255 - GREY),
        "signed 16 bits": (tiff((grey >> 4).astype(np.int16), tags={339: 2}), GREY),
        "I": (saved(Image.fromarray(grey.astype(np.int32)), "TIFF"), GREY),
        "F to 1": (saved(Image.fromarray(GREY / np.float32(255)), "TIFF"), GREY),
        "F to 255": (saved(Image.fromarray(GREY.astype(np.float32)), "TIFF"), GREY),
        "La": (
            tiff(np.dstack([GREY * (ALPHA > 99), (ALPHA > 99) * np.uint8(255)]), tags={338: 1}),
            GREY | (ALPHA < 100) * np.uint8(255),
        ),
    }
    for order in "<>":
        for deflate in (False, True):
            for name, samples, pixels in (("grey", grey, GREY), ("RGB", colour >> 4, RGB), ("RGBA", DEEP, RGBA)):
                files[f"TIFF {name} {order} {deflate}"] = tiff(samples, order, deflate=deflate), pixels
    return files
