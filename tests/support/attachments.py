"""Builds small files to attach to requests."""

import base64
import struct
import zlib


def encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def make_data_url(data: bytes, media_type: str = "application/octet-stream") -> str:
    return f"data:{media_type};base64,{encode_base64(data)}"


def make_png(color: tuple[int, int, int], side_pixels: int = 8) -> bytes:
    def make_chunk(chunk_type: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    # Width, height, bit depth 8, color type 2 (RGB), and the default compression, filter and interlace methods.
    header = make_chunk(b"IHDR", struct.pack(">IIBBBBB", side_pixels, side_pixels, 8, 2, 0, 0, 0))
    pixels = make_chunk(b"IDAT", zlib.compress((b"\0" + bytes(color) * side_pixels) * side_pixels))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + make_chunk(b"IEND", b"")


def make_pdf(*pages: str, encrypted: bool = False, graphics: str = "") -> bytes:
    """Return a PDF with one line of text on each page. No password opens it if `encrypted` is set.

    `graphics` is added to each page's content stream.
    """
    # Objects 1 to 3 are the catalog, page tree and font. Each page then adds a page object and a content stream.
    page_references = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{page_references}]/Count {len(pages)}"
        "/MediaBox[0 0 600 800]/Resources<</Font<</F 3 0 R>>>>>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    for text in pages:
        content_stream = f"BT /F 12 Tf 50 700 Td ({text}) Tj ET {graphics}".rstrip()
        objects.append(f"<</Type/Page/Parent 2 0 R/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(content_stream)}>>\nstream\n{content_stream}\nendstream")
    body = "%PDF-1.4\n"
    xref_table = "0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        xref_table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    password_hash = "ab" * 32
    object_count = len(objects) + 1
    encryption_entry = (
        f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{password_hash}>/U<{password_hash}>>>/ID[<00><00>]"
        if encrypted
        else ""
    )
    trailer = f"trailer\n<</Size {object_count}/Root 1 0 R{encryption_entry}>>\nstartxref\n{len(body)}\n%%EOF"
    return f"{body}xref\n0 {object_count}\n{xref_table}{trailer}".encode()
