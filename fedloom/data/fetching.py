"""Finding a source's files: in a folder, an archive, a bucket, on the web, or at its publisher's."""

import hashlib
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedloom.data import archives, limits
from fedloom.data.files import Fetched, File, Progress, is_about_the_data, is_litter, natural_order, sha256_of
from fedloom.data.sources import reader_of
from fedloom.data.wording import count, some
from fedloom.errors import InputError, suggestion
from fedloom.options.data import Source, Text

Listing = dict[str, Callable[[], File]]
"""Each file's name, and how to get it: only those that a reader wants are copied from S3."""


def fetch_source(source: Source, progress: Progress) -> Fetched:
    if not hasattr(source, "path"):
        return Fetched()
    reader = reader_of(source)
    notes: list[str] = []

    def wanted(option: str) -> tuple[File, ...]:
        location = getattr(source, option, None)
        if location is None:
            return ()
        listing = _list(location, f"data.source.{option}", progress)
        names = sorted(listing, key=natural_order)
        chosen = reader.choose(names)
        if not chosen and len(names) == 1 and location.endswith(names[0]):
            chosen = names  # named by the user, so its ending does not matter
        if not chosen:
            raise InputError(
                f"data.source.{option}: {location} holds {f'only {some(names)}' if names else 'nothing'}. "
                f"It must hold {reader.EXPECTED}."
            )
        if skipped := [name for name in sorted({*names} - {*chosen}) if not is_about_the_data(name)]:
            notes.append(f"Skipped {count(len(skipped), 'file')} in {location}: {some(skipped)}.")
        return tuple(listing[name]() for name in chosen)

    files, test_files = wanted("path") or _published(source, progress), wanted("test_path")
    tokenizer = _tokenizer(source.tokenizer, progress) if isinstance(source, Text) else None
    hashes = [[(file.name, _hash(file)) for file in group] for group in (files, test_files)]
    digest = hashlib.sha256(json.dumps([hashes, tokenizer and _hash(tokenizer)]).encode()).hexdigest()
    return Fetched(files, test_files, tokenizer, digest, tuple(notes))


def _hash(file: File) -> str:
    try:
        limits.check_size(file.origin, file.path.stat().st_size, limits.FILE_BYTES)
        return sha256_of(file.path)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def _published(source: Source, progress: Progress) -> tuple[File, ...]:
    from fedloom.data.downloads import PUBLISHED, download_published

    listing: Listing = {}
    for published in PUBLISHED[source.type]:
        listing |= _inside(download_published(published, progress))
    return tuple(listing[name]() for name in reader_of(source).choose(sorted(listing, key=natural_order)))


def _tokenizer(tokenizer: str, progress: Progress) -> File | None:
    if tokenizer == "characters":
        return None
    if "://" not in tokenizer and not Path(tokenizer).is_absolute():
        from fedloom.data.downloads import download_tokenizer

        return download_tokenizer(tokenizer)
    listing = _list(tokenizer, "data.source.tokenizer", progress)
    name = next(iter(listing)) if len(listing) == 1 else "tokenizer.json"
    if name not in listing:
        raise InputError(
            f"data.source.tokenizer: {tokenizer} has no tokenizer.json. A fast tokenizer's save_pretrained writes one."
        )
    return listing[name]()


def _list(location: str, option: str, progress: Progress) -> Listing:
    scheme, _, rest = location.rpartition("://")
    if scheme in ("http", "https"):
        from fedloom.data.downloads import download_address

        return _inside(download_address(location, option, progress))
    if scheme == "s3":
        from fedloom.data.buckets import list_bucket

        found = list_bucket(location, option, progress)
        return _inside(found) if isinstance(found, File) else found
    if scheme not in ("", "file"):
        raise InputError(
            f"{option}: {scheme}:// cannot be read. Give a path, or an s3:// or https:// address."
        )

    path = Path(rest)
    if path.is_dir():
        return _walk(path, rest)
    if path.is_file():
        return _inside(File(path.name, path, rest))
    siblings = [sibling.name for sibling in path.parent.glob("*")]
    hint = suggestion(path.name, siblings) if siblings else ""
    raise InputError(
        f"{option}: there is no file or folder {path}. "
        + (hint if hint.startswith("Did") else "A relative path starts from the options file's folder.")
    )


def _inside(file: File) -> Listing:
    """The members of an archive, or else the file itself."""
    if not archives.is_archive(file):
        return {file.name: lambda: file}
    return _walk(archives.unpacked(file, _hash(file)), file.origin)


def _walk(root: Path, origin: str) -> Listing:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    listing: Listing = {}
    # Links are followed, since people assemble data sets from them; the limit on depth ends a loop.
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        subfolders[:] = [name for name in subfolders if not is_litter(name)]
        inside = Path(folder).relative_to(root)
        limits.check_listing(origin, len(listing) + len(names), len(inside.parts))
        for name in ((inside / name).as_posix() for name in names if not is_litter(name)):
            listing[name] = partial(File, name, root / name, f"{origin}/{name}")
    return listing
