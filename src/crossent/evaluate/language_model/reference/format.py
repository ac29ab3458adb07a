"""The files of a reference: their names, and what the manifest and a part's documents hold."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from crossent.evaluate.json_values import json_value
from crossent.evaluate.language_model.digests import digest
from crossent.evaluate.language_model.options import MANIFEST
from crossent.evaluate.language_model.reading.records import Record
from crossent.evaluate.language_model.texts import TokenizedDocument, TokenizedText
from crossent.evaluate.language_model.tokens import Tokens
from crossent.evaluate.language_model.windows import WindowBounds

VERSION = 1
HEAD, TOKENIZER, TEMPORARY = "head.safetensors", "tokenizer", ".tmp"
_TEXT_FACTS = (
    *("lead", "scored_bytes", "dropped_bytes", "unknown_tokens"),
    *("splits_token", "repeats_lead"),
)


def documents_name(part: int) -> str:
    return f"documents-{part:06}.safetensors"


def states_name(part: int, index: int) -> str:
    return f"states-{part:06}-{index:05}.safetensors"


def write_file(path: Path, content: bytes) -> None:
    """Write all of the file or none of it, whenever the process or the machine stops."""
    temporary = path.with_name(path.name + TEMPORARY)
    with temporary.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    """Write the manifest with a checksum of its own."""
    text = json.dumps(manifest | {"checksum": digest(manifest)}, indent=1)
    write_file(folder / MANIFEST, text.encode())


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return the manifest, or raise a `ValueError` if it is damaged or of another version."""
    path = folder / MANIFEST
    if not path.is_file():
        raise ValueError(f"{folder} is not a saved reference, as it has no {MANIFEST}")
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version, checksum = manifest["version"], manifest.pop("checksum", None)
    except (ValueError, TypeError, KeyError):
        raise damaged(folder, f"{MANIFEST} cannot be read") from None
    if version != VERSION:
        raise ValueError(
            f"{folder} has format version {version}, and this release reads {VERSION}; "
            "upgrade crossent"
        )
    if checksum != digest(manifest):
        raise damaged(folder, f"{MANIFEST} has been changed")
    return manifest


def damaged(folder: Path, cause: str) -> ValueError:
    return ValueError(f"the reference {folder} is damaged: {cause}. Copy it again, or save it anew")


def as_metadata(facts: dict[str, Any]) -> dict[str, str]:
    return {"crossent": json.dumps(json_value(facts), default=str)}


def read_metadata(path: Path) -> dict[str, Any]:
    with safe_open(path, "numpy") as file:
        facts: dict[str, Any] = json.loads(file.metadata()["crossent"])
    return facts


def documents_file(
    records: Sequence[Record], contents: Sequence[TokenizedDocument | ValueError], **facts: Any
) -> bytes:
    """Return the file of a part's records, each with its tokens or why it was skipped."""
    entries, arrays = [], dict[str, Any]()
    for number, (record, document) in enumerate(zip(records, contents, strict=True)):
        entry = {name: getattr(record, name) for name in ("file", "line", "place", "fields")}
        if isinstance(document, ValueError):
            entries.append(entry | {"skipped": str(document)})
            continue
        entry |= {n: getattr(document, n) for n in ("prompted", "answer", "choice_characters")}
        entry["texts"] = [{n: getattr(text, n) for n in _TEXT_FACTS} for text in document.texts]
        entries.append(entry)
        for index, text in enumerate(document.texts):
            arrays |= {f"{number}.{index}.{name}": array for name, array in _arrays(text)}
    return safetensors.numpy.save(arrays, as_metadata(facts | {"records": entries}))


def _arrays(text: TokenizedText) -> Iterator[tuple[str, Any]]:
    yield "text", np.frombuffer(text.tokens.data, np.uint8)
    yield "ids", text.tokens.ids.astype(np.int32)
    yield "scored", text.scored
    yield "windows", np.array(text.windows, np.int64).reshape(-1, 3)
    if text.tokens.edges is not None:
        yield "edges", text.tokens.edges


def read_documents_file(path: Path, first_slot: int) -> list[Record]:
    """Return a part's records. Its first scored token has `first_slot` in the whole reference."""
    arrays, records = safetensors.numpy.load_file(path), []
    for number, entry in enumerate(read_metadata(path)["records"]):
        content: TokenizedDocument | ValueError
        if "skipped" in entry:
            content = ValueError(entry["skipped"])
        else:
            texts = [
                _text(arrays, f"{number}.{i}", facts) for i, facts in enumerate(entry["texts"])
            ]
            choices = entry["answer"], entry["choice_characters"]
            content = TokenizedDocument(entry["prompted"], texts, *choices, first_slot)
            first_slot += content.slot_count
        records.append(
            Record(entry["file"], entry["line"], entry["place"], content, entry["fields"])
        )
    return records


def _text(arrays: dict[str, Any], key: str, facts: dict[str, Any]) -> TokenizedText:
    ids, edges = arrays[f"{key}.ids"].astype(np.int64), arrays.get(f"{key}.edges")
    return TokenizedText(
        tokens=Tokens(arrays[f"{key}.text"].tobytes(), ids, edges),
        scored=arrays[f"{key}.scored"],
        windows=[WindowBounds(*bounds) for bounds in arrays[f"{key}.windows"].tolist()],
        **facts,
    )
