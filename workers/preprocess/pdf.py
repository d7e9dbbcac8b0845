"""Extracts a PDF's text in a subprocess, because PDFium is not thread-safe and cannot be interrupted.

The subprocess runs this file as a script, with the PDF on stdin and the text or an error message on stdout.
"""

import asyncio
import resource
import sys
from collections import Counter
from typing import Any

MAX_PAGES = 1000
READ_TIMEOUT_S = 30
MAX_MEMORY_BYTES = 512 * 2**20
MAX_TEXT_CHARACTERS = 2**24
_MAX_SUBPROCESSES = 2
_MAX_REPORTED_PAGES = 20
_REJECTED_EXIT_CODE = 3
_MIN_DRAWING_PATHS = 10  # Fewer paths are usually rules and underlines.
_DAMAGED_REASON = f"is damaged, or needs more than {MAX_MEMORY_BYTES // 2**20} MiB to read"

_subprocess_semaphore = asyncio.Semaphore(_MAX_SUBPROCESSES)


class PdfReadError(Exception):
    """The message completes the sentence "The file is a PDF that ..."."""


async def extract_pdf_text(data: bytes) -> str:
    async with _subprocess_semaphore:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(sys.executable, "-P", __file__, stdin=pipe, stdout=pipe)
        try:
            output, _ = await asyncio.wait_for(process.communicate(data), READ_TIMEOUT_S)
        except TimeoutError:
            raise PdfReadError(f"takes more than {READ_TIMEOUT_S} seconds to read") from None
        finally:
            if process.returncode is None:
                process.kill()
                await process.communicate()
    if process.returncode:
        raise PdfReadError(output.decode() if process.returncode == _REJECTED_EXIT_CODE else _DAMAGED_REASON)
    return output.decode()


def _extract_with_pdfium(data: bytes) -> str:
    import pypdfium2 as pdfium  # type: ignore[import-untyped]

    try:
        document = pdfium.PdfDocument(data)
        if len(document) > MAX_PAGES:
            raise PdfReadError(f"has {len(document)} pages, and the limit is {MAX_PAGES}")
        page_texts = []
        character_count = 0
        for page_number, page in enumerate(document, 1):
            text = page.get_textpage().get_text_range().replace("\r\n", "\n").strip()
            character_count += len(text)
            if character_count > MAX_TEXT_CHARACTERS:
                raise PdfReadError(f"has more than {MAX_TEXT_CHARACTERS} characters of text")
            page_texts.append(text + _describe_omitted_graphics(page, page_number) if text else "")
            page.close()
    except pdfium.PdfiumError as error:
        is_encrypted = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        raise PdfReadError("is encrypted" if is_encrypted else "is damaged") from None
    if empty_pages := [str(number) for number, text in enumerate(page_texts, 1) if not text]:
        page_numbers = ", ".join(empty_pages[:_MAX_REPORTED_PAGES])
        raise PdfReadError(f"has pages without text, which may be scans: {page_numbers}")
    return "\n\n".join(page_texts)


def _describe_omitted_graphics(page: Any, page_number: int) -> str:
    """Return a line that tells the model which graphics of `page` it does not see, or "" if there are none."""
    from pypdfium2 import raw

    object_counts = Counter(page_object.type for page_object in page.get_objects())
    descriptions = []
    if image_count := object_counts[raw.FPDF_PAGEOBJ_IMAGE]:
        descriptions.append("1 image" if image_count == 1 else f"{image_count} images")
    if object_counts[raw.FPDF_PAGEOBJ_PATH] >= _MIN_DRAWING_PATHS:
        descriptions.append("vector graphics, such as a chart or table lines")
    return f"\n[Omitted from page {page_number}: {' and '.join(descriptions)}]" if descriptions else ""


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (READ_TIMEOUT_S, READ_TIMEOUT_S))  # Applies even if the parent is killed.
    if sys.platform == "linux":  # macOS does not support RLIMIT_AS.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    try:
        sys.stdout.buffer.write(_extract_with_pdfium(sys.stdin.buffer.read()).encode(errors="replace"))
    except PdfReadError as error:
        print(error, end="")
        sys.exit(_REJECTED_EXIT_CODE)
