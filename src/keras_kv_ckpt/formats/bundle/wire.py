"""The little of Protocol Buffers that bundles use. Damaged input raises `ValueError`."""

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The unsigned number at `at`, and the position after it."""
    number = 0
    for place, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return number % 2**64, at + place + 1
    raise ValueError("a number has no end")


def read_bytes(data: bytes, at: int, size: int) -> tuple[bytes, int]:
    if at + size > len(data):
        raise ValueError("a record is cut short")
    return data[at : at + size], at + size


class Message:
    """A parsed message. As in proto3, an absent field is zero or empty and unknown ones are skipped."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._blobs: dict[int, list[bytes]] = {}
        at = 0
        while at < len(data):
            tag, at = read_varint(data, at)
            field, kind = tag >> 3, tag & 7
            if kind == _VARINT:
                number, at = read_varint(data, at)
                self._numbers[field] = number - 2**64 if number >= 2**63 else number
            elif kind in (_FIXED32, _FIXED64):
                blob, at = read_bytes(data, at, 4 if kind == _FIXED32 else 8)
                self._numbers[field] = int.from_bytes(blob, "little")
            elif kind == _BYTES:
                size, at = read_varint(data, at)
                blob, at = read_bytes(data, at, size)
                self._blobs.setdefault(field, []).append(blob)
            else:
                raise ValueError(f"a field has the unknown wire type {kind}")

    def number(self, field: int, default: int = 0) -> int:
        return self._numbers.get(field, default)

    def blob(self, field: int) -> bytes:
        return self._blobs.get(field, [b""])[-1]

    def message(self, field: int) -> "Message":
        return Message(self.blob(field))

    def messages(self, field: int) -> list["Message"]:
        return [Message(blob) for blob in self._blobs.get(field, ())]


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def number_field(field: int, number: int) -> bytes:
    return varint(field << 3 | _VARINT) + varint(number)


def fixed32_field(field: int, number: int) -> bytes:
    return varint(field << 3 | _FIXED32) + number.to_bytes(4, "little")


def blob_field(field: int, blob: bytes) -> bytes:
    return varint(field << 3 | _BYTES) + varint(len(blob)) + blob
