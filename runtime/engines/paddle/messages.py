"""Arrays and plain data as bytes. A pickle would let anyone who reaches a rank's port run code there."""

import json
import struct
from typing import Any

import numpy as np

from ....dialects.types import to_dtype
from ...rank import RankResult

_LENGTH = struct.Struct("<Q")


def pack(value: Any) -> bytes:
    buffers: list[bytes] = []

    def described(item: Any) -> Any:
        if isinstance(item, RankResult):
            return {"@result": vars(item)}
        buffers.append(item.tobytes())
        return {"@array": [item.dtype.name, item.shape, item.nbytes]}

    header = json.dumps(value, default=described).encode()
    return b"".join([_LENGTH.pack(len(header)), header, *buffers])


def unpack(data: bytes) -> Any:
    offset = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    header = data[_LENGTH.size : offset]

    def restored(item: dict[str, Any]) -> Any:
        nonlocal offset
        if isinstance(item.get("@array"), list):
            dtype, shape, size = item["@array"]
            offset += size
            return np.frombuffer(data[offset - size : offset], to_dtype(dtype)).reshape(shape).copy()
        return RankResult(**item["@result"]) if isinstance(item.get("@result"), dict) else item

    return json.loads(header, object_hook=restored)
