"""The cluster tests that `make test-all` runs, and for which CI's 30 minutes have no room.

Each is a further case of a mechanism that keeps another case on the real stack in CI. A name
with no parameters stands for all of them.
"""

_BY_FILE = {
    "ansible/test_rollout.py": [
        "test_a_changed_spec_is_one_reload_also_after_a_run_that_was_killed",
        "test_a_wheel_that_fails_on_the_last_host_is_rolled_back_under_the_ranks",
        "test_the_head_is_removed_and_comes_back_as_a_new_first_host",
        "test_the_role_goes_back_to_0_2_0_and_leaves_it_with_one_load_each",
    ],
    # These follow one another on one deployment, so they are here all together or not at all.
    "cluster/test_daemon_restarts.py": [
        "test_a_drain_goes_on_to_its_end[vllm]",
        "test_a_keeper_that_is_killed_under_a_successor_leaves_nothing[vllm]",
        "test_a_load_goes_on_to_its_end[vllm]",
        "test_a_rank_that_dies_while_its_daemon_is_away_is_named_and_replaced[vllm]",
        "test_a_reload_goes_on_to_its_end[vllm]",
        "test_a_spare_takes_over_from_a_daemon_that_cannot_come_back[vllm]",
        "test_killed_and_frozen_daemons_cost_no_request_and_no_readiness[vllm]",
    ],
    "cluster/test_deaths.py": [
        "test_a_killed_process_is_named_and_replaced[mpi]",
        "test_a_rank_that_fails_to_load_is_named_with_its_own_error[tensorrt_llm-0]",
    ],
    "cluster/test_drain.py": [
        "test_requests_in_flight_finish_whole[grpc-llm-no-counter]",
        "test_requests_in_flight_finish_whole[grpc-no-counter]",
        "test_requests_in_flight_finish_whole[worker-no-counter]",
    ],
    "cluster/test_gateway.py": ["test_smollm2_chats_as_it_does_in_transformers"],
    "cluster/test_hangs.py": [
        "test_iterations_do_not_hide_a_hang[postprocessing-unused]",
        "test_neither_arrivals_nor_cached_answers_hide_a_hang_of_the_llm_api[decoupled]",
        "test_neither_arrivals_nor_cached_answers_hide_a_hang_of_the_llm_api[plain]",
        "test_requests_that_keep_arriving_do_not_hide_a_frozen_rank[no-counter]",
        "test_tokens_for_the_probe_do_not_hide_a_hang_on_the_route_of_a_bls[ensemble]",
        "test_tokens_for_the_probe_do_not_hide_a_hang_on_the_route_of_a_bls[tensorrt_llm]",
    ],
    "cluster/test_kinds.py": ["test_a_death_behind_the_launcher_is_noticed[2025]"],
    "cluster/test_load.py": [
        "test_a_backlog_of_the_llm_api_with_no_new_arrivals_is_no_hang[plain]",
        "test_a_full_queue_is_no_hang[by-completed-requests]",
    ],
    "cluster/test_nccl_check.py": [
        "test_a_launch_waits_for_a_test_that_hangs_until_its_deadline",
        "test_it_names_the_pair_that_fails_and_a_wrong_sum",
    ],
    "cluster/test_replicas_behind_haproxy.py": [
        "test_an_openai_server_whose_new_revision_dies_and_whose_hosts_die",
        "test_an_openai_server_with_no_free_gpu_and_with_a_changing_count",
    ],
    "cluster/test_serving.py": ["test_localhost_may_be_any_of_the_hosts[127.0.0.2,127.0.0.1]"],
    "cluster/test_slow_drain.py": [
        "test_a_stream_of_slow_iterations_is_not_idle[cpp]",
        "test_requests_behind_a_long_prefill_finish_though_the_model_is_stalled[blind-direct]",
        "test_requests_behind_a_long_prefill_finish_though_the_model_is_stalled[blind]",
        "test_requests_behind_a_long_prefill_finish_though_the_model_is_stalled[counter]",
        "test_requests_behind_a_long_prefill_finish_though_the_model_is_stalled[cpp-direct]",
        "test_requests_behind_a_long_prefill_finish_though_the_model_is_stalled[cpp]",
        "test_requests_behind_a_long_prefill_finish_though_the_model_is_stalled[python-direct]",
    ],
    "demo/test_demo.py": [
        "test_it_serves_until_a_signal_and_leaves_nothing[SIGKILL]",
        "test_the_tour_answers_with_smollm2_before_and_after_a_killed_rank",
        "test_under_open_mpi_5_without_namespaces_the_ranks_run_as_one_host",
    ],
    "hosts/test_collective.py": ["test_a_broken_pair_and_a_closed_port_are_named"],
    "hosts/test_daemon_faults.py": [
        "test_it_goes_on_serving_with_a_warning_when_its_state_cannot_be_saved[make_read_only]",
        "test_the_counts_survive_on_disk_when_every_member_is_killed",
    ],
    "hosts/test_haproxy.py": ["test_one_address_works_across_a_power_cut_and_a_stop_of_the_head"],
    "hosts/test_partitions.py": [
        "test_a_long_partition_with_no_spare_ends_in_one_restart",
        "test_a_one_way_partition_moves_the_ranks_to_a_spare_that_hears_both",
        "test_it_serves_and_restarts_through_a_loss_of_five_percent",
    ],
    "hosts/test_power.py": [
        "test_without_a_spare_status_names_the_host_and_service_returns_with_it"
    ],
    "hosts/test_replicas.py": [
        "test_replicas_serve_through_a_split_in_a_rollout_an_upgrade_and_a_power_cut"
    ],
    "hosts/test_sites.py": [
        "test_it_serves_with_a_sites_own_settings_login_shell_and_host_names[4-names2]",
        "test_it_serves_with_a_sites_own_settings_login_shell_and_host_names[5-names1]",
    ],
    "hosts/test_systemd.py": [
        "test_a_member_with_a_wrong_key_is_kept_out_and_both_sides_say_why[node2]",
        "test_three_hosts_serve_in_any_start_order_and_leave_nothing[4-node1 node2 node3]",
    ],
    "packages/test_distributions.py": ["test_an_install_with_the_extra_runs_the_demo[git]"],
    "reference/test_launch.py": [
        "test_any_number_of_ranks_gives_the_same_tokens[5]",
        "test_any_number_of_ranks_gives_the_same_tokens[6]",
        "test_any_number_of_ranks_gives_the_same_tokens[7]",
    ],
    "reference/test_smollm2.py": [
        "test_greedy_tokens_of_one_rank_equal_those_of_transformers",
        "test_greedy_tokens_of_several_ranks_equal_those_of_transformers[1-2]",
    ],
    "slurm/test_jobs.py": [
        "test_a_daemon_that_freezes_and_keeps_dying_is_left_out_and_a_requeue_starts_afresh"
    ],
    "trtllm_serve/test_first_request.py": ["test_the_manuals_steps_lead_to_an_answer"],
}
TESTS = frozenset(f"tests/{path}::{name}" for path, names in _BY_FILE.items() for name in names)


def pytest_itemcollected(item):
    if TESTS & {item.nodeid, item.nodeid.partition("[")[0]}:
        item.add_marker("extra")
