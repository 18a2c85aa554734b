"""Fill and compare memory with a repeating pattern, at the speed of memcpy and without NumPy."""


def fill(memory: memoryview, pattern: bytes) -> None:
    """Repeat `pattern` over all of `memory`."""
    block = _block(pattern, len(memory))
    for start in range(0, len(memory), len(block)):
        part = memory[start : start + len(block)]
        part[:] = memoryview(block)[: len(part)]


def first_difference(memory: memoryview, pattern: bytes) -> int | None:
    """The offset of the first byte that `fill` would change, if any."""
    block = _block(pattern, len(memory))
    for start in range(0, len(memory), len(block)):
        part = memory[start : start + len(block)]
        # `==` on a memoryview unpacks one item at a time.
        if not block.startswith(part):
            return start + next(at for at, byte in enumerate(part) if byte != block[at])
    return None


def _block(pattern: bytes, length: int) -> bytes:
    return pattern * (min(length, 1 << 14) // len(pattern) + 1)
