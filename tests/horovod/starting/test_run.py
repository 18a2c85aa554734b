"""`horovod.run` on one host."""

import os
import pickle
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener, answer_challenge, deliver_challenge

import pytest

import alcoll.horovod
from alcoll.horovod.runner import _caller, _hosts, _options, _transport


def test_results_come_in_rank_order_with_labelled_output(python, jobs):
    output = python("""
        import os, sys, warnings, alcoll, horovod
        from horovod.common import basics as hvd

        class Result:
            def __init__(self, *values): self.values = values

        def main(a, *, b):
            hvd.init()
            print("hello")
            return Result(hvd.rank(), os.environ["HOROVOD_LOCAL_RANK"], alcoll.allreduce(a * b))

        with warnings.catch_warnings(record=True) as caught:
            found = horovod.run(main, (2,), {"b": 5}, np=3, use_gloo=True, output_filename="out")
        assert [it.values for it in found] == [(rank, str(rank), 30) for rank in range(3)]
        assert type(found[0]) is Result and "num_proc" in str(caught[0].message)

        os.mkdir("bin")
        with open("bin/python", "w") as file:
            file.write(f'#!/bin/sh\\nWRAPPED=yes exec {sys.executable} "$@"')
        os.chmod("bin/python", 0o755)
        assert horovod.run(lambda: os.environ["WRAPPED"], executable="bin/python") == ["yes"]
    """)
    assert sorted(output.splitlines()) == [f"[{rank}]<stdout>:hello" for rank in range(3)]
    assert (jobs.folder / "out/rank.2/stdout").read_text() == "[2]<stdout>:hello\n"


def test_a_failure_is_a_runtime_error_whose_cause_is_the_ranks(python):
    python("""
        import os, alcoll, horovod

        def main(fail):
            alcoll.barrier()
            if alcoll.rank() == 1:
                fail()
            alcoll.barrier()

        raises, dies = lambda: {}["k"], lambda: os._exit(3)
        for fail, kind, words in [(raises, KeyError, "'k'"), (dies, alcoll.Error, "rank 1 died")]:
            try:
                horovod.run(main, [fail], num_proc=2)
                raise SystemExit("it returned")
            except RuntimeError as error:
                assert type(error.__cause__) is kind and words in str(error), error
    """)


def test_an_elastic_job_gives_the_first_results_of_its_last_world(python):
    python("""
        import os, alcoll, horovod
        from horovod.common import basics as hvd

        def main(doomed):
            hvd.init()
            first = hvd.rank()

            @alcoll.elastic.run
            def train(state):
                alcoll.barrier()
                if first in doomed:
                    raise KeyError("lost")
                return hvd.rank(), first, alcoll.allreduce(1)

            return train(alcoll.elastic.State())

        options = {"num_proc": 4, "min_num_proc": 2, "hosts": "localhost:4"}
        assert horovod.run(main, [[0]], **options) == [(0, 1, 3), (1, 2, 3)]
        try:
            horovod.run(main, [[0, 1, 2]], **options)
            raise SystemExit("it returned")
        except RuntimeError as error:
            assert type(error.__cause__) is KeyError, error
    """)


@pytest.mark.orphans
def test_ranks_end_with_a_caller_that_is_killed(jobs):
    program = "import horovod, os, time\n"
    program += "horovod.run(lambda: (open('started', 'w'), time.sleep(100)), num_proc=2)"
    caller = jobs.popen([sys.executable, "-c", program])
    jobs.posted("started")
    os.kill(caller.pid, signal.SIGKILL)
    jobs.until(lambda: not jobs.alive())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hosts": "localhost:1", "hostfile": "hosts"}, "not allowed with"),
        ({"use_gloo": True, "use_mpi": True}, "not allowed with"),
        ({"num_proc": 3, "hosts": "localhost:2"}, "too few slots"),
        ({"num_proc": 0}, "whole number"),
    ],
)
def test_bad_arguments_start_nothing(options, message):
    with pytest.raises(ValueError, match=message):
        alcoll.horovod.run(print, **options)


def test_only_ranks_with_the_key_get_the_task_or_are_heard(monkeypatch):
    with _transport.Server(memoryview(b"task"), True, None) as server, ThreadPoolExecutor() as pool:
        address = server.listener.getsockname()
        assert address[0] == "127.0.0.1"
        server.listener.setblocking(True)

        def served(action):
            pool.submit(server.accept, server.listener)
            return action()

        # One that says nothing holds up neither the others nor the end.
        with served(lambda: socket.create_connection(address)) as silent:
            assert silent.recv(1)
            with pytest.raises(AuthenticationError):
                served(lambda: Client(address, authkey=b"wrong"))
            with served(lambda: Client(address)) as keyless:
                keyless.recv_bytes()
                keyless.send_bytes(pickle.dumps("outcome"))
                assert b"FAILURE" in keyless.recv_bytes()
            monkeypatch.setattr(os, "environ", dict(server.variables))
            assert served(_transport.Client().fetch) == b"task"
    assert server.outcomes == []


@pytest.mark.parametrize("lie", ["a rank's proof", "an unsigned task"])
def test_a_rank_takes_a_task_only_from_the_caller(monkeypatch, lie):
    keys = _transport._Keys("key")

    def mock(listener):
        with listener.accept() as rank:
            deliver_challenge(rank, keys.rank)
            # What another rank would answer, or what the real caller would.
            answer_challenge(rank, keys.rank if lie == "a rank's proof" else keys.caller)
            rank.recv_bytes()
            _transport._send(rank, b"task", keys.rank)

    with Listener(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        monkeypatch.setenv(_transport._VARIABLE, f"key {listener.address[1]} 1 host")
        pool.submit(mock, listener)
        with pytest.raises(ConnectionError if lie == "a rank's proof" else AuthenticationError):
            _transport.Client().fetch()


@pytest.mark.parametrize(
    ("hosts", "stays"), [("localhost:4", True), ("localhost:2,spare.invalid:2", False)]
)
def test_the_caller_listens_for_spare_hosts(hosts, stays):
    options = _options.parse(["-np=2", "--min-np=2", "--max-np=2", f"--hosts={hosts}"])
    assert _caller._stays_here(*_hosts.plan(options, print)) == stays
