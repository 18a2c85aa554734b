"""Passes a job's output on to the caller's `sys.stdout` and `sys.stderr`.

In a notebook those are the cell, which the process's own descriptors are not.
"""

import codecs
import contextlib
import io
import locale
import sys
from typing import Literal

_TAIL_BYTES = 4096


class Relay:
    def __init__(self, stream: Literal["stdout", "stderr"]) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder(locale.getpreferredencoding(False))("replace")
        # The last write, and the end of those before.
        self.recent = b""

    def write(self, data: bytes) -> None:
        self.recent = self.recent[-_TAIL_BYTES:] + data
        stream = getattr(sys, self._stream)
        if stream is None:
            return
        # A reader that has gone, as `tee` does at Ctrl-C, must not cost the ranks their work.
        with contextlib.suppress(OSError, ValueError):
            if type(stream) is io.TextIOWrapper:
                stream.flush()
                stream.buffer.write(data)
            else:
                stream.write(self._decoder.decode(data))
            stream.flush()

    def last_line(self) -> str:
        return self.recent.decode(errors="replace").rstrip().rpartition("\n")[2]
