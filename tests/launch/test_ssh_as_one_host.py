"""Tests of a job on one host, run again with its ranks on two hosts and ssh between them."""

import pytest
from harness.namespaces import SSH_DOUBLE
from launch import test_blame, test_ending, test_output, test_signals, test_terminal
from launch.test_terminal import terminal  # noqa: F401

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def jobs(jobs, network):
    """Even ranks, and so rank 0, are on the other host."""

    def command(size, rank):
        hosts = ",".join(f"node{1 - rank % 2}" for rank in range(size))
        rank = jobs.python(rank) if isinstance(rank, str) else rank
        return [*network.hosts[0].enter, *jobs.alcoll, "run", "--launcher=ssh", "-H", hosts, *rank]

    jobs.command = command
    jobs.env["ALCOLL_SSH"] = str(SSH_DOUBLE / "ssh-over-tcp")
    yield jobs
    # A launcher that gave up on its output does not wait for the other host.
    jobs.until(lambda: not jobs.alive())


SAME = {
    test_blame: [
        "a_rank_in_a_wrapper_script_that_lingers",
        "a_rank_that_the_launcher_had_to_end_is_not_blamed",
    ],
    test_ending: [
        "survivors_of_a_failure_get_sigterm_and_then_sigkill",
        "a_rank_that_succeeds_early_ends_nothing",
        "children_of_ranks_end_with_the_job",
        "killing_the_launcher_kills_the_job",
        "a_suspended_job_dies_with_its_launcher",
    ],
    test_output: [
        "lines_written_in_pieces_stay_whole",
        "a_pause_inside_a_line_does_not_break_it",
        "binary_output_of_one_rank_is_unchanged",
        "last_lines_without_a_newline_arrive_apart",
        "prompts_and_progress_bars_show_while_ranks_run",
        "only_rank_0_reads_stdin",
        "a_reader_that_leaves_ends_the_job",
        "a_checkpoint_survives_the_reader_dying_of_the_same_interrupt",
        "a_stalled_reader_does_not_hold_up_signals",
        "a_full_disk_is_a_failure",
        "closed_standard_streams",
    ],
    test_signals: [
        "a_signal_to_the_launchers_group_reaches_each_rank_once",
        "user_signals_spare_the_ranks_workers",
        "a_checkpoint_may_outlast_its_wrapper_script",
        "a_second_interrupt_kills",
        "ranks_start_with_default_signals_except_under_nohup",
    ],
    test_terminal: [
        "ctrl_c_interrupts_each_rank_once",
        "ctrl_z_suspends_the_ranks_until_fg",
        "closing_the_terminal_lets_ranks_save",
    ],
}
for module, names in SAME.items():
    globals().update({f"test_{name}": getattr(module, f"test_{name}") for name in names})
