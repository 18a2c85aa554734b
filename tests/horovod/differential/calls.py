"""Random programs of collective calls."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from program import align

import horovod.torch as hvd

FLOATS = [torch.float16, torch.float32, torch.float64]
INTEGERS = [torch.int32, torch.int64]
# Horovod moves these, but does not reduce them.
NARROW = [torch.uint8, torch.int8, torch.int16]
GROUPED = ["allreduce", "allgather", "reducescatter"]
KINDS = ["allreduce", *GROUPED, "broadcast", "alltoall"]


class Call:
    """One collective in one of its forms, with this rank's tensors."""

    def __init__(self, p, name=None, is_async=None, has_gradient=False):
        draw = p.shared
        self.kind = draw.choice(KINDS)
        self.is_grouped = self.kind in GROUPED and draw.random() < 0.35
        self.is_async = draw.random() < 0.3 if is_async is None else is_async
        can_write = self.kind in ("allreduce", "broadcast") and not has_gradient
        self.in_place = can_write and draw.random() < 0.4
        self.function = "".join(
            ["grouped_" * self.is_grouped, self.kind, "_async" * self.is_async, "_" * self.in_place]
        )
        reduces = self.kind in ("allreduce", "reducescatter")
        integers = [] if has_gradient else INTEGERS if reduces else INTEGERS + NARROW
        self.dtype = draw.choice(FLOATS + integers)
        self.keywords, self.shown, self.most = {}, {}, 20
        process_set = draw.choice([hvd.global_process_set] * len(p.sets) + p.sets)
        self.ranks = process_set.ranks
        self.is_member = p.rank in self.ranks
        if process_set is not hvd.global_process_set:
            self._pass("process_set", process_set, self.ranks)
        if name is not None:
            self._pass("name", name)
        if reduces:
            self._draw_reduction(draw, has_gradient)
        if self.kind == "broadcast":
            self._pass("root_rank", draw.choice(self.ranks))
        shapes = [self._draw_shape(p) for _ in range(draw.randint(1, 4) if self.is_grouped else 1)]
        self.inputs = [p.tensor(shape, self.dtype, self.most) for shape in shapes]
        for x in self.inputs:
            x.requires_grad_(has_gradient)

    def _pass(self, keyword, value, shown=None):
        self.keywords[keyword] = value
        self.shown[keyword] = value if shown is None else shown

    def _draw_reduction(self, draw, has_gradient):
        ops = [None, "Average", "Sum"]
        if self.kind == "allreduce":
            ops += [True, False] if has_gradient else [True, False, "Min", "Max", "Product"]
        op = draw.choice(ops)
        if isinstance(op, bool):
            self._pass("average", op)
        elif op:
            self._pass("op", getattr(hvd, op), op)
        if op == "Product":
            self.most = 3
        for keyword in ("prescale_factor", "postscale_factor"):
            if draw.random() < 0.25:
                self._pass(keyword, draw.choice([0.25, 0.5, 0.75, 1.25]))
        if not (self.is_async or self.in_place) and draw.random() < 0.25:
            self._pass("compression", hvd.Compression.fp16, "fp16")

    def _draw_shape(self, p):
        draw, count = p.shared, len(self.ranks)
        rest = [draw.randint(1, 3) for _ in range(draw.randint(0, 2))]
        if self.kind == "allgather":
            return [p.own.randint(0, 3), *rest]
        if self.kind == "reducescatter":
            return [draw.randint(1, 9), *rest]
        if self.kind != "alltoall":
            return draw.choice([rest, rest, [draw.randint(0, 40), *rest]])
        form = draw.choice([None, list, functools.partial(torch.tensor, dtype=torch.int32)])
        if form is None:
            return [count * p.own.randint(1, 2), *rest]
        splits = [p.own.randint(0, 2) for _ in range(count)]
        self._pass("splits", form(splits))
        return [sum(splits), *rest]

    def __str__(self):
        inputs = ", ".join(f"{self.dtype}{list(x.shape)}" for x in self.inputs)
        keywords = "".join(f", {key}={value}" for key, value in self.shown.items())
        return f"{self.function}({inputs}{keywords})"

    def start(self):
        argument = self.inputs if self.is_grouped else self.inputs[0]
        self._started = getattr(hvd, self.function)(argument, **self.keywords)

    def finish(self):
        self.result = hvd.synchronize(self._started) if self.is_async else self._started
        outputs = self.outputs()
        is_input = [y is x for x, y in zip(self.inputs, outputs)]  # noqa: B905
        outcome = {"result": self.result, "inputs": self.inputs, "is_input": is_input}
        # Its errors are those of float16, whatever the dtype.
        return {"float16": outcome} if "compression" in self.keywords else outcome

    def outputs(self):
        if isinstance(self.result, torch.Tensor):
            return [self.result]
        return self.result[: len(self.inputs)]

    def run(self):
        self.start()
        return self.finish()


def blocking(p):
    for number in range(12):
        call = Call(p, p.shared.choice([None, "again", f"call {number}"]))
        if call.is_member:
            p.record(f"{number}: {call}", call.run)
        align()


def gradients(p):
    def differentiate(call):
        outcome = call.run()
        loss = sum((y * p.tensor(y.shape, y.dtype)).sum() for y in call.outputs())
        loss.backward()
        outcome.get("float16", outcome)["gradients"] = [x.grad for x in call.inputs]
        return outcome

    for number in range(6):
        call = Call(p, is_async=False, has_gradient=True)
        if call.is_member:
            p.record(f"{number}: {call}", functools.partial(differentiate, call))
        align()


def _shuffled(p, calls):
    calls = [call for call in calls if call.is_member]
    return p.own.sample(calls, len(calls))


def shuffled(p):
    calls = [Call(p, f"call {number}", is_async=True) for number in range(12)]
    for call in _shuffled(p, calls):
        call.start()
    for call in _shuffled(p, calls):
        polls = p.own.random() < 0.3
        while polls and not hvd.poll(call._started):
            time.sleep(0.001)
        p.record(str(call), call.finish)


def threads(p):
    calls = _shuffled(p, [Call(p, f"call {number}") for number in range(8)])
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(call.run) for call in calls]
    for number, future in enumerate(futures):
        p.record(str(calls[number]), future.result)


def sparse(p):
    op, process_set = p.shared.choice(["Sum", "Average"]), p.shared.choice(p.sets)
    shape, dtype = [6, p.shared.randint(1, 3)], p.shared.choice(FLOATS[1:])
    rows = [p.own.randrange(6) for _ in range(p.own.randint(0, 4))]
    values = p.tensor([len(rows), shape[1]], dtype)
    indices = torch.tensor([rows], dtype=torch.int64)
    x = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
    reduce = functools.partial(hvd.sparse_allreduce_async, x, "sparse", getattr(hvd, op))
    p.record(f"{op} of {len(rows)} rows", lambda: reduce()())
    if process_set.included():
        p.record(f"{op} in {process_set.ranks}", lambda: reduce(process_set)())


def objects(p):
    rank = p.rank
    thing = {"rank": rank, "text": "é" * p.own.randint(0, 300), "tensor": p.tensor([rank, 2])}
    root, process_set = p.shared.randrange(p.size), p.shared.choice(p.sets)
    p.record("broadcast", lambda: hvd.broadcast_object(thing, root))
    p.record("the root keeps its own", lambda: hvd.broadcast_object(thing, root) is thing)
    p.record("a closure", lambda: hvd.broadcast_object(lambda: rank, root, "closure")())
    p.record("allgather", lambda: hvd.allgather_object(thing))
    p.record("allgather, named", lambda: hvd.allgather_object(rank or None, name="ranks"))
    if process_set.included():
        last = process_set.ranks[-1]
        p.record("in a set", lambda: hvd.broadcast_object(thing, last, process_set=process_set))


def dynamic_sets(p):
    taken = [each.ranks for each in [hvd.global_process_set, *p.sets]]
    added = []
    for _ in range(3):
        ranks = p.shared.sample(range(p.size), p.shared.randint(1, p.size))
        if sorted(ranks) not in taken:
            taken.append(sorted(ranks))
            added.append(hvd.add_process_set(p.shared.choice([list, hvd.ProcessSet])(ranks)))
    p.sets = p.sets[:1] + added * 3
    for each in added:
        p.record(f"{each.ranks}", lambda s=each: [s.ranks, s.size(), s.included()])
        p.record(f"the rank in {each.ranks}", each.rank)
    blocking(p)
    hvd.barrier()
    for each in p.shared.sample(added, len(added)):
        p.record(f"removing {each.ranks}", lambda s=each: hvd.remove_process_set(s))
        p.record(f"{each.ranks} after", lambda s=each: [s.process_set_id, s.size(), s.rank()])
        p.record(f"{each.ranks} again", lambda s=each: hvd.remove_process_set(s))


def join(p):
    """The ranks leave one by one, so which is the last is certain."""
    steps = p.shared.sample(range(p.size + 1), p.size)
    plans = [
        (p.shared.choice(["Sum", "Average"]), p.shared.choice(FLOATS + INTEGERS))
        for _ in range(p.size + 1)
    ]
    for step, (op, dtype) in enumerate(plans[: steps[p.rank]]):
        x = p.tensor([step + 1, 2], dtype)
        reduce = functools.partial(hvd.allreduce, x, name=f"step {step}", op=getattr(hvd, op))
        p.record(f"{step}: {op} of {dtype}", reduce)
    p.record("the last rank", hvd.join)
    align()
    p.record("afterwards", lambda: hvd.allreduce(p.tensor([2])))


def adasum(p):
    if p.size == 3:
        return
    for dtype in FLOATS[1:]:
        xs = [p.tensor([p.shared.randint(1, 30)], dtype) for _ in range(3)]
        p.record(f"{dtype}", lambda xs=xs: hvd.allreduce(xs[0], op=hvd.Adasum))
        p.record(f"{dtype}, grouped", lambda xs=xs: hvd.grouped_allreduce(xs, op=hvd.Adasum))
    x = p.tensor([3, 4])
    p.record("scaled", lambda: hvd.allreduce(x, None, None, hvd.Compression.none, hvd.Adasum, 2, 3))
    p.record("zeros on rank 0", lambda: hvd.allreduce_(x * bool(p.rank), op=hvd.Adasum))


PROGRAMS = {
    **{blocking: 8, gradients: 8, shuffled: 5, threads: 3, sparse: 3},
    **{objects: 1, dynamic_sets: 2, join: 2, adasum: 1},
}
