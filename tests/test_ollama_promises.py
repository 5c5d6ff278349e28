"""The tests that state the promises, on Ollama's API. Those in test_promises.py run on it in their own file.

Pytest collects a test that is imported, and gives it this file's `api`.
"""

# ruff: noqa: F401

import pytest

from tests.inprocess import Site
from tests.test_copies import (
    test_a_reply_with_no_other_text_can_be_sent_back,
    test_each_text_is_taken_out_and_the_conversation_goes_on,
)
from tests.test_edits import (
    begin,
    test_a_deleted_message_is_named_and_the_others_keep_their_ids,
    test_an_edit_behind_the_window_is_shown_as_newer_than_the_handoff,
    test_an_edit_costs_only_its_word_and_undoing_it_restores_that,
)
from tests.test_handoffs import test_a_prepared_handoff_is_used_with_no_ask_and_all_since_is_in_the_tail
from tests.test_hidden_rounds import (
    test_a_call_that_is_written_out_as_text_does_not_reach_the_client,
    test_a_hidden_round_can_lead_to_the_clients_call,
    test_a_hidden_round_is_answered_and_put_back_where_it_happened,
    test_a_rollover_asked_for_in_a_mixed_reply_happens_on_the_next_request,
    test_text_around_a_hidden_call_joins_into_one_reply,
    test_the_clients_tool_keeps_a_clashing_name,
)
from tests.test_last_try import test_the_conversation_is_endless_at_one_refusal_a_window
from tests.test_memory import (
    test_a_fork_sees_the_notes_as_they_were_at_its_branch_point,
    test_every_result_of_a_parallel_group_reads_back,
    test_notes_are_written_appended_listed_and_read,
)
from tests.test_no_harm import (
    MODELS,
    site,
    test_a_document_that_fits_beside_its_max_tokens_goes_whole,
    test_a_large_paste_after_a_chat_goes_whole_and_is_there_for_the_next_question,
    test_a_large_result_goes_whole,
    test_input_that_fits_only_as_the_client_sent_it_goes_so_in_a_later_window,
)
from tests.test_opening import test_a_search_for_a_path_leads_to_its_result
from tests.test_people import (
    test_a_tool_exchange_that_is_reused_as_an_example_brings_nothing,
    test_answers_from_a_cache_bring_nothing,
    test_pressing_the_same_buttons_as_a_trimmed_chat_does_not_join_it,
)
from tests.test_recall import test_a_question_arrives_with_its_evidence
from tests.test_recognition import (
    test_a_retry_sends_the_same_bytes,
    test_an_unknown_history_over_the_limit_is_answered_and_then_known,
    test_another_key_inherits_nothing,
    test_forks_and_side_requests_leave_the_main_line_as_it_was,
    test_two_agents_with_the_same_task_stay_apart,
)
from tests.test_repairs import (
    test_an_overflow_that_never_ends_reaches_the_client,
    test_refused_tools_are_left_out_from_then_on,
)
from tests.test_rollover import (
    test_a_result_larger_than_the_window_is_cut_in_the_middle,
    test_an_upstream_that_counts_three_times_the_estimate,
    test_cut_arguments_stay_valid_json,
    test_results_as_large_as_the_room_cause_at_most_one_rollover_each,
    test_the_limit_can_fall_anywhere_in_a_group_of_parallel_calls,
    test_the_task_outlives_a_bare_continue,
)


@pytest.fixture(params=["ollama"])
def api(request):
    return request.param


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("ollama-promises"), MODELS | {"m": {"context_window": 6000}}) as shared:
        yield shared
