"""What the negotiator needs of torch, above all to keep calls in order on a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from alcoll.horovod._requests import Request
from alcoll.torch._tensors import TorchTensors


@dataclass
class _Order:
    device: torch.device
    # The event after which the inputs are ready, and then that after which the results are.
    event: Any


class Torch(TorchTensors):
    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__(device)
        self._streams: dict[torch.device, Any] = {}

    def device_of(self, x: Tensor) -> str:
        return "cpu" if x.is_cpu else x.device.type

    def widen(self, x: Tensor) -> Tensor:
        return x.to(torch.float64, copy=True)

    def narrow(self, x: Tensor, model: Tensor) -> Tensor:
        return x.to(model.dtype)

    def note_stream(self, request: Request) -> None:
        if request.tensors and not request.tensors[0].is_cpu:
            device = request.tensors[0].device
            request.stream = _Order(device, _current_stream(device).record_event())

    def launch(self, requests: Sequence[Request], call: Callable[[], None]) -> None:
        if torch.is_inference_mode_enabled():
            # A waiter's mode must not mark the results of others' requests.
            with torch.inference_mode(False):
                return self.launch(requests, call)
        orders = [request.stream for request in requests if isinstance(request.stream, _Order)]
        if not orders:
            return call()
        # A stream of its own lets the program's go on computing.
        device = orders[0].device
        module = torch.get_device_module(device)
        if device not in self._streams:
            self._streams[device] = module.Stream(device)
        stream = self._streams[device]
        with module.device(device), module.stream(stream):
            for order in orders:
                stream.wait_event(order.event)
            call()
            done = stream.record_event()
        for request in requests:
            request.stream.event = done
            for x in request.tensors:
                x.record_stream(stream)


TORCH = Torch()


def _current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


def has_ended(request: Request) -> bool:
    """For a request that is done on the host."""
    return request.stream is None or request.error is not None or request.stream.event.query()


def follow(request: Request) -> None:
    """Puts the current stream after a request that is done on the host."""
    stream = _current_stream(request.stream.device)
    stream.wait_event(request.stream.event)
    for result in request.results:
        if isinstance(result, Tensor):
            result.record_stream(stream)
