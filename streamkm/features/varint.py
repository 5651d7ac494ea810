"""Variable-length integers in compiled code, as Avro, Protobuf and Kafka records store them."""

from numpy import int64, uint64

from streamkm.features.string_column import Bytes, get_byte, jit_inline

MAX_VARINT_BYTES = 10  # for 64 bits


@jit_inline
def read_varint(data: Bytes, position: int, end: int, is_zigzag: bool) -> tuple[int, int]:
    """Return the value and the position after it, which is -1 if the varint is invalid."""
    bits = uint64(0)
    for index in range(min(end - position, MAX_VARINT_BYTES)):
        byte = get_byte(data, position + index)
        bits |= uint64(byte & 127) << uint64(7 * index)
        if byte < 128:
            value = int64(bits >> uint64(1)) ^ -(int64(bits) & 1) if is_zigzag else int64(bits)
            return value, position + index + 1  # type: ignore[return-value]
    return 0, -1


@jit_inline
def write_zigzag(value: int, out: Bytes, position: int) -> int:
    """Write `value` as a zigzag varint at `out[position]`, and return the position after it."""
    bits = uint64((value << 1) ^ (value >> 63))
    while bits > uint64(127):
        out[uint64(position)] = bits | uint64(128)
        bits, position = bits >> uint64(7), position + 1
    out[uint64(position)] = bits
    return position + 1


@jit_inline
def get_zigzag_size(value: int) -> int:
    """Return the number of bytes that `write_zigzag` writes for `value`."""
    bits, size = uint64((value << 1) ^ (value >> 63)), 1
    while bits > uint64(127):
        bits, size = bits >> uint64(7), size + 1
    return size
