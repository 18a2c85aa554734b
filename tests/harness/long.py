"""Which tests are left to `make test-long`, so that `make test` stays within half an hour."""

from fnmatch import fnmatchcase

# Each repeats, with other ranks, a backend that `make test` also runs.
POOLS = {
    *[("shm-denied", 7), ("shm", 4), ("tcp", 4), ("tcp", 7)],
    *[("openmpi", 2), ("openmpi", 4), ("openmpi", 7)],
    *[("mpich", 2), ("impi", 3), ("oneccl", 3), ("oneccl", 7), ("hosts-ccl", 3)],
    *[("nccl", 3), ("nccl", 7), ("host-transfer", 3), ("host-transfer", 7)],
    *[("usm-oneccl", 3), ("usm-transfer", 3)],
}

# By path under tests/ and name. A `?` stands for the bracket before the parameters.
TESTS = [
    "build/test_wheel.py::*",
    "cluster/test_elastic_hosts.py::*_grow_*",
    "cluster/test_elastic_hosts.py::*_at_random*",
    "cluster/test_elastic_hosts.py::*_through_openssh*",
    "cluster/test_elastic_hosts.py::test_a_command_that_hangs*",
    "cluster/test_elastic_hosts.py::test_a_frozen_rank*",
    "cluster/test_elastic_hosts.py::test_a_rank_that_is_lost_before*",
    "cluster/test_elastic_hosts.py::test_slots_are_dropped*",
    "cluster/test_deadlocks.py::*mpi*",
    "conformance/test_huge.py::*",
    "conformance/test_layouts.py::*?usm-*",
    "conformance/test_messages.py::test_thousands_of_sends*transfer*",
    "conformance/test_mismatches.py::*?usm-transfer*",
    "conformance/test_nestings.py::*?usm-*",
    "conformance/test_out.py::*?usm-*",
    "conformance/test_programs.py::test_more_random_programs*",
    "conformance/test_sizes.py::*?host-transfer*",
    "conformance/test_sizes.py::*?usm-*",
    "elastic/test_backends.py::test_a_new_default_group*",
    "elastic/test_backends.py::test_on_cuda*",
    "elastic/test_commits.py::test_a_collective_that_ends_on_only_some_ranks?(?,)*",
    "elastic/test_commits.py::test_a_kill_at_every_line*-1]",
    "elastic/test_commits.py::test_kills_that_follow_each_other*-100]",
    "elastic/test_jax.py::*",
    "elastic/test_newcomers.py::test_the_example*",
    "elastic/test_newcomers.py::test_training_that*",
    "elastic/test_tensorflow.py::*",
    "elastic/test_torch.py::*compiled*",
    "faults/test_children.py::*?tcp*",
    "faults/test_deadlocks.py::test_a_call_in_a_graph*",
    "faults/test_deadlocks.py::test_at_the_end*?tcp*",
    "faults/test_deadlocks.py::test_groups_of_torch*",
    "faults/test_killed.py::test_in_a_stream_of_calls*?tcp*",
    "faults/test_leaving.py::test_ending_abruptly*?tcp*",
    "faults/test_lost_work.py::*?tcp*",
    "faults/test_resources.py::*?tcp*",
    "faults/test_timeouts.py::test_the_warning_comes_after_a_minute*",
    "horovod/starting/test_elastic_launch.py::test_a_job_that_stays_short*",
    "horovod/starting/test_elastic_launch.py::test_a_slot_is_used_again*",
    "horovod/starting/test_horovodrun.py::test_mpi_args*openmpi*",
    "horovod/starting/test_hosts.py::test_through_*",
    "horovod/differential/*",
    "horovod/elastic/test_newcomers.py::test_training_that*",
    "horovod/elastic/test_run.py::test_a_kill_at_every_line*-1]",
    "horovod/elastic/test_tensorflow.py::*",
    "horovod/libraries/*",
    "horovod/tensorflow/test_faults.py::*",
    "horovod/tensorflow/test_sessions.py::test_adasum*",
    "horovod/tensorflow/test_sessions.py::test_many_independent*-2]",
    "horovod/tensorflow/test_sessions.py::test_replicas_that_differ*",
    "horovod/tensorflow/test_training.py::test_fit_with_a_local_layer*",
    "horovod/tensorflow/test_training.py::test_one_rank_resumes*",
    "launch/test_elastic.py::*_1000_replacements*",
    "launch/test_elastic.py::*?tcp*",
    "launch/test_elastic.py::*_before_the_start?*-2]",
    "gpu/test_deadlocks.py::*",
    "launch/test_ssh_as_one_host.py::*",
    "mpi/test_deadlocks.py::*mpich*",
    "oneccl/test_deadlocks.py::*",
    "regroup/test_frozen.py::test_a_rank_that*?tcp*",
    "regroup/test_frozen.py::test_a_side_must*?tcp*",
    "regroup/test_hosts.py::*no side knows*",
    "regroup/test_hosts.py::*the larger side*",
    "regroup/test_survivors.py::test_a_survivor_that_computes*?tcp*",
    "regroup/test_survivors.py::test_survivors_that_do_not_need*?tcp-a *",
    "soak/test_limits.py::test_64_ranks_on_one_host*",
    "spawn/test_ray.py::*executor_in_a_placement_group*",
    "spawn/test_ray.py::*executor_that_fails*",
    "tools/test_check.py::test_starts_its_own_ranks*",
    "tools/test_compare.py::test_every_collective_against_a_peer?*mpi*",
    "tools/test_compare.py::test_torch_tensors_and_crowded_cores*",
    "tools/test_device_option.py::test_tensors_go_to_the_device_and_back*",
    "training/*::test_the_example*",
    "training/c10d/test_compile.py::test_every_call*",
    "training/c10d/test_releases.py::*",
    "training/c10d/test_starting.py::test_after_torch_has_renamed_something*",
    "training/c10d/test_trainers.py::*",
    "training/torch/test_horovod_calls.py::test_adasum*",
    "training/torch/test_compile.py::test_every_call*",
]

# Of those, these stay.
KEPT = [
    "conformance/test_huge.py::test_broadcast?tcp-2*",
]


def is_long(item, pool):
    name = item.nodeid.removeprefix("tests/")
    if any(fnmatchcase(name, pattern) for pattern in KEPT):
        return False
    is_repeat = pool is not None and name.startswith("conformance/") and pool[:2] in POOLS
    return is_repeat or any(fnmatchcase(name, pattern) for pattern in TESTS)
