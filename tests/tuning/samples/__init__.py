"""Files in the released formats. Users keep theirs, so these are never regenerated. Their times are arbitrary."""

import json
from pathlib import Path

WINNERS = Path(__file__).parent / "winners_v1.json"
CALLS = Path(__file__).parent / "calls_v1.json"

RESAVED = {
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: b"\xff\xfe" + text.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16, big-endian": lambda text: b"\xfe\xff" + text.encode("utf-16-be"),
    "reformatted": lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
}


def edited(sample, *path, value):
    """Return the sample's bytes with the value at `path` replaced, or removed if it is `...`."""
    node = document = json.loads(sample.read_text())
    for step in path[:-1]:
        node = node[step]
    if value is ...:
        del node[path[-1]]
    else:
        node[path[-1]] = value
    return json.dumps(document).encode()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
