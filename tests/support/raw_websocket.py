"""WebSocket frames that a client library would not send."""


def make_websocket_frame_header(payload_bytes: int, is_final: bool = True) -> bytes:
    """Return the header of a client's binary frame, with a 64-bit length and a mask of zeros."""
    return bytes([0x82 if is_final else 0x02, 0xFF]) + payload_bytes.to_bytes(8) + bytes(4)
