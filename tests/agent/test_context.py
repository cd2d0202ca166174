"""The window that is really served, and what happens when it fills."""

import itertools
import re
from hashlib import sha1

import pytest

from codehamr import Status
from project import ANSWER, CLAIM, FIX, GIVE_UP, RUN_TEST
from server import Reply, bash, flat, frame, frames, page, read, refusal, say, think, write

TASK = "Read the chapters.  Keep «this» wording,\nword for word."


def tokens(request):
    return len(flat(request)) // 4


def serving(window, steps, overflow):
    """A step that plays `steps`, but answers with `overflow` whenever a request does not fit."""
    steps = itertools.chain(steps, itertools.repeat(ANSWER))
    return lambda request: overflow if tokens(request) > window else next(steps)


def breaks(requests):
    """How many requests do not begin with the whole request before them."""
    return sum(not flat(new).startswith(flat(old)) for old, new in zip(requests, requests[1:]))


def holds(request, prompt):
    return any(item.get("content") == prompt for item in request["input"])


def listing(**fields):
    return {"data": [{"id": "another", "context_length": 99_999}, {"id": "scripted", **fields}]}


STUDIO = {"key": "scripted", "max_context_length": 99_999, "loaded_instances": [{"config": {"context_length": 4096}}]}
WINDOW_PAGES = {
    "llama-server": {"/v1/models": {"data": [{"id": "x.gguf", "meta": {"n_ctx": 4096, "n_ctx_train": 99_999}}]}},
    "llama-server's props": {"/props": {"default_generation_settings": {"n_ctx": 4096}}},
    "ollama": {"/api/ps": {"models": [{"name": "a"}, {"name": "scripted:latest", "context_length": 4096}]}},
    "vllm": {"/v1/models": listing(max_model_len=4096)},
    "litellm": {"/v1/models": listing(max_input_tokens=4096, max_output_tokens=512)},
    "lm studio": {"/api/v1/models": {"models": [STUDIO]}},
    "openrouter": {"/v1/models": listing(context_length=99_999, top_provider={"context_length": 4096})},
    "openrouter's null": {"/v1/models": listing(context_length=4096, top_provider={"context_length": None})},
}


@pytest.mark.parametrize("pages", WINDOW_PAGES.values(), ids=WINDOW_PAGES)
def test_the_served_window_is_never_exceeded_on_default_settings(local, server, pages):
    local.configure(context_size=None)
    server.pages |= pages
    result = local.run(*local.reading(20), ANSWER, prompt=TASK)
    assert (result.code, len(server.requests)) == (0, 21)
    assert max(tokens(request) + request["max_output_tokens"] for request in server.requests) <= 4096
    assert all(holds(request, TASK) for request in server.requests)
    assert result.err.count("OLLAMA_CONTEXT_LENGTH") == 1


def test_a_window_that_ollama_lowers_between_turns_is_followed(local, server):
    def running(_):
        return {"models": [{"name": "scripted", "context_length": 4096 if len(server.requests) > 10 else 32_768}]}

    server.pages["/api/ps"] = running
    local.talk(*local.reading(10), ANSWER, prompts=[TASK, "And now?"])
    assert tokens(server.requests[10]) > 4096 > tokens(server.requests[11])


def test_an_ollama_that_restarts_smaller_within_a_turn_is_not_believed(local, server):
    local.configure(context_size=None)
    server.pages["/api/ps"] = {"models": [{"name": "scripted", "context_length": 32_768}]}

    def restarted(_):
        server.pages["/api/ps"]["models"][0]["context_length"] = 4096
        return Reply(frames(write("blind", "x"), input_tokens=4000, output_tokens=5))

    assert local.run(*local.reading(9), restarted, ANSWER, prompt=TASK).verdict["status"] == "unchanged"
    assert tokens(server.requests[-1]) < 4096 and holds(server.requests[-1], TASK)


def test_an_ollama_that_was_down_for_a_turn_is_still_asked_for_its_window(local, server):
    def running(_):
        turn = sum(holds(server.requests[-1], prompt) for prompt in ("One.", "Two.")) if server.requests else 0
        return (
            refusal(503, "down") if turn == 1 else {"models": [{"name": "scripted", "context_length": 32_768 >> turn}]}
        )

    server.pages["/api/ps"] = running
    local.talk(ANSWER, prompts=["One.", "Two.", "Three."])
    assert "8,192" in local.notices


def test_a_window_that_was_raised_as_advised_is_used(local, server):
    agent = local.agent(ANSWER)
    server.pages["/v1/models"] = listing(max_model_len=4096)
    assert "--ctx-size" in agent.turn("word " * 5000).reason
    server.pages["/v1/models"] = listing(max_model_len=32_768)
    assert agent.turn("word " * 5000).status is Status.UNCHANGED


def test_the_trained_size_of_a_model_that_a_router_has_not_loaded_is_not_its_window(local, server):
    server.pages["/v1/models"] = listing(status={"value": "unloaded"}, meta={"n_ctx": 32_768})
    agent = local.agent(ANSWER)
    agent.turn("One.")
    assert agent.server.served == 0
    server.pages["/v1/models"] = listing(status={"value": "loaded"}, meta={"n_ctx": 4096})
    agent.turn("Two.")
    assert server.requests[-1]["max_output_tokens"] < 4096


def test_context_size_wins_when_it_is_smaller(local, server):
    local.configure(context_size=4096)
    server.pages["/v1/models"] = listing(max_model_len=99_999)
    result = local.run(*local.reading(20), ANSWER)
    assert (result.code, result.err) == (0, "")
    assert max(map(tokens, server.requests)) < 4096


@pytest.mark.parametrize("listed", [None, [], {"data": [None, 3, {"id": 4}]}, listing(max_model_len=-1)], ids=str)
def test_a_strange_model_list_stops_nothing(local, server, listed):
    server.pages["/v1/models"] = listed
    assert local.run(ANSWER).code == 0


def test_five_small_steps_in_8k_shrink_nothing(local, server):
    local.configure(context_size=8192)
    local.run(*local.reading(5, lines=30), ANSWER)
    assert (len(server.requests), breaks(server.requests)) == (6, 0)


@pytest.mark.parametrize(
    ("fields", "least", "most"),
    [({}, 16_384, 16_384), ({"context_size": 8192}, 5000, 7700), ({"max_tokens": 30_000}, 30_000, 30_000)],
)
def test_a_reply_may_use_the_room_that_is_left(local, server, fields, least, most):
    local.configure(**fields)
    local.run(ANSWER)
    assert least <= server.requests[0]["max_output_tokens"] <= most


def test_a_prompt_that_cannot_fit_is_refused_with_both_sizes_and_not_kept(local, server):
    local.configure(context_size=4096)
    local.run(ANSWER)
    result = local.run(flags="--json -p --resume", prompt="word " * 10_000)
    sizes = [int(size.replace(",", "")) for size in re.findall(r"\d[\d,]{3,}", result.verdict["reason"])]
    assert (result.code, len(server.requests)) == (1, 1)
    assert 4096 in sizes
    assert any(9000 < size < 20_000 for size in sizes)
    assert local.run(flags="-p --resume").code == 0


OPENAI = {"code": "context_length_exceeded", "message": "Your input exceeds the context window of this model."}
NAMING = {
    "llama-server": "request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it",
    "vllm": "This model's maximum context length is 4096 tokens. However, your request has 5000 input tokens.",
    "vllm's other": "The engine prompt length 5000 exceeds the max_model_len 4096. Please reduce prompt.",
    "lm studio": "Trying to keep the first 5000 tokens. The model is loaded with context length of only 4096 tokens",
    "lm studio's other": "Cannot truncate prompt with n_keep (5000) >= n_ctx (4096)",
    "openrouter": "This endpoint's maximum context length is 4096 tokens. However, you requested about 5000 tokens",
    "anthropic": "prompt is too long: 5000 tokens > 4096 maximum",
}
OVERFLOWS = {name: refusal(400, text) for name, text in NAMING.items()} | {
    "upstream": page({"error": {"message": "Provider returned error", "metadata": {"raw": NAMING["anthropic"]}}}, 400),
    "ollama": refusal(400, "the prompt is longer than the context length"),
    "lm studio without a size": refusal(400, "The number of tokens to keep is greater than the context length"),
    "openai": page({"error": OPENAI}, 400),
    "openai in the stream": Reply([frame({"type": "response.failed", "response": {"error": OPENAI}})]),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_overflow_is_learnt_from_and_never_sent_again(local, server, name):
    local.configure(context_size=None)
    result = local.run(serving(4096, local.reading(25), OVERFLOWS[name]), prompt=TASK)
    assert result.code == 0, result
    assert all(holds(request, TASK) for request in server.requests)
    assert len(set(map(flat, server.requests))) == len(server.requests)
    assert 1 <= sum(tokens(request) > 4096 for request in server.requests) <= (1 if name in NAMING else 3)


def test_an_overflow_that_no_shrink_cures_ends_the_turn(local, server):
    result = local.run(*local.reading(3), OVERFLOWS["openai"])
    assert result.code == 1
    assert len(set(map(str, server.requests))) == len(server.requests) < 12


def test_overflows_that_nothing_cured_do_not_bar_the_next_prompt(local, server):
    server.pages["/v1/models"] = listing(max_model_len=32_768)

    def step(request):
        return ANSWER if holds(request, "Hi.") else OVERFLOWS["openai"]

    verdicts = local.talk(*local.reading(3), step, prompts=[TASK, "Hi."])
    assert [verdict.status for verdict in verdicts] == [Status.ERROR, Status.UNCHANGED]


def test_an_overflow_caused_by_the_room_for_the_reply_is_cured(local, server):
    def vllm(request):
        return OVERFLOWS["vllm"] if tokens(request) + request["max_output_tokens"] > 4096 else ANSWER

    assert local.run(vllm).code == 0
    assert len(server.requests) == 2


@pytest.mark.parametrize(("count", "lines"), [(3, 700), (12, 60)], ids=["at a stroke", "creeping"])
def test_a_silent_cut_is_noticed_and_the_prompt_sent_again(local, count, lines):
    blind = Reply(frames(say("What was the task?"), input_tokens=3000, output_tokens=5))
    result = local.run(serving(4096, local.reading(count, lines), blind), flags="--yolo -p", prompt=TASK)
    assert (result.code, result.out) == (0, "It adds them.\n")
    assert "OLLAMA_CONTEXT_LENGTH" in result.err


@pytest.mark.parametrize(
    ("text", "characters_per_token"),
    [("Исправь ошибку в расчёте суммы заказа. ", 3), ("请修复订单总额的计算错误。", 1.6), (" " * 40 + "pass\n", 12)],
    ids=["russian", "chinese", "deep indentation"],
)
def test_text_that_tokenises_well_is_not_taken_for_a_silent_cut(local, server, text, characters_per_token):
    prompt = text * (20_000 // len(text))
    counted = 500 + int(len(prompt) / characters_per_token)
    result = local.run(Reply(frames(ANSWER, input_tokens=counted, output_tokens=5)), prompt=prompt)
    assert (result.code, result.err, len(server.requests)) == (0, "", 1)


def test_old_reasoning_that_the_template_leaves_out_is_not_taken_for_a_silent_cut(local, server):
    steps = iter([*([think("let me see " * 900), step] for step in local.reading(4)), [ANSWER], [ANSWER]])

    def qwen(request):  # it counts reasoning only after the latest prompt
        shown = [item for item in request["input"] if item["type"] != "reasoning" or not holds(request, "And now?")]
        return Reply(frames(*next(steps), input_tokens=tokens({**request, "input": shown}), output_tokens=9))

    local.talk(qwen, prompts=[TASK, "And now?"])
    assert "silently" not in local.notices
    assert (len(server.requests), breaks(server.requests)) == (6, 0)


def test_the_estimate_is_corrected_from_reported_usage(local, server):
    local.configure(context_size=8192)
    steps = iter([*local.reading(20), ANSWER])
    result = local.run(lambda request: Reply(frames(next(steps), input_tokens=tokens(request) * 2, output_tokens=9)))
    assert result.code == 0
    assert max(map(tokens, server.requests)) * 2 <= 8192


def test_shrinking_is_rare_and_drops_old_output_first(local, server):
    local.configure(context_size=16_384)
    local.run(*local.reading(60), ANSWER, prompt=TASK)
    assert len(server.requests) == 61
    assert 1 <= breaks(server.requests) <= 6
    first = next(new for old, new in zip(server.requests, server.requests[1:]) if breaks([old, new]))
    results = [item["output"] for item in first["input"] if "output" in item]
    assert len(results[0]) < 300 < len(results[-1])


@pytest.mark.parametrize(
    "big",
    [
        [write("big", "a line of the file\n" * 3000)],
        [think("round and round " * 2000), read(".")],
        [say("on and on " * 3000), read(".")],
        [bash(f"seq {number} 9999") for number in range(12)],
    ],
    ids=["file body", "reasoning", "text", "many results"],
)
def test_one_step_larger_than_the_window_is_made_to_fit(local, server, big):
    local.configure(context_size=4096)
    assert local.run(big, GIVE_UP, prompt=TASK).code == 3
    assert tokens(server.requests[1]) < 4096
    assert holds(server.requests[1], TASK)
    assert local.results


def test_a_stub_is_not_written_over_the_file(local):
    local.configure(context_size=4096)
    body = "a line of the file\n" * 3000
    local.run(write("big", body), lambda request: {**request["input"][1], "call_id": "again"}, GIVE_UP)
    assert local.get("big") == body.encode()
    assert "cannot see" in local.results[-1]


def test_the_task_under_way_stays_the_latest_prompt_and_earlier_ones_stay_too(local, server):
    local.configure(context_size=4096)
    local.run(*local.reading(6), ANSWER, prompt="Task A")
    local.run(*local.reading(25), ANSWER, flags="-p --resume", prompt=TASK)
    assert breaks(server.requests[7:])
    for request in server.requests[7:]:
        assert [item["content"] for item in request["input"] if item.get("role") == "user"] == ["Task A", TASK]


def test_the_prompt_and_all_its_steering_survive_shrinks_and_a_resume(local, server):
    local.configure(context_size=4096)
    additions = {2: ["Leave «shop.py»  alone.\nReally. " * 9], 12: ["Skip the index.", "Be brief."]}
    agent = local.agent(*local.reading(30), ANSWER)
    agent.turn(TASK, lambda: additions.get(len(server.requests), []))
    local.run(ANSWER, flags="-p --resume")
    assert breaks(server.requests) > 2
    for number, request in enumerate(server.requests):
        words = "".join(item.get("content") or item.get("output", "") for item in request["input"])
        due = [text for since, texts in additions.items() if since <= number for text in texts]
        assert all(text in words for text in (TASK, *due)), number
        assert tokens(request) < 4096


def test_steering_too_long_for_the_window_is_refused_and_bars_no_later_prompt(local, server):
    local.configure(context_size=4096)
    agent = local.agent(read("."), ANSWER)
    assert agent.turn(TASK, lambda: ["word " * 9000]).status is Status.ERROR
    assert agent.turn("Hi.").status is Status.UNCHANGED
    assert max(map(tokens, server.requests)) < 4096


def test_after_shrinking_the_model_still_knows_what_it_changed_and_last_tried(local, server):
    local.configure(context_size=4096)
    local.run(FIX, *local.reading(40), GIVE_UP)
    assert "price * count" not in flat(server.requests[-1])
    assert "changed: shop.py" in flat(server.requests[-1])
    assert all(f'chapter{number}\\"' in flat(request) for number, request in enumerate(server.requests[2:]))


def test_a_receipt_survives_a_shrink(local):
    local.configure(context_size=4096)
    assert local.run(FIX, RUN_TEST, *local.reading(20), CLAIM).verdict["status"] == "verified"


def test_resuming_a_nearly_full_window_keeps_the_prefix(local, server):
    local.configure(context_size=16_384)
    steps = iter(local.reading(60))

    def step(request):  # a tokeniser that needs fewer tokens than the program first guesses
        counted = int(tokens(request) * 0.75)
        return Reply(frames(next(steps) if counted < 11_500 else ANSWER, input_tokens=counted, output_tokens=9))

    local.run(step)
    assert breaks(server.requests) == 0
    local.run(ANSWER, flags="-p --resume")
    assert breaks(server.requests) == 0


def test_an_error_that_only_mentions_the_context_is_retried_as_it_was(local, server):
    busy = refusal(500, "failed to load the model with context length 32768", {"Retry-After": "0"})
    assert local.run(busy, ANSWER).code == 0
    assert server.requests[0] == server.requests[1]


def test_a_long_earlier_prompt_stays_while_it_fits(local, server):
    local.configure(context_size=8192)
    local.run(ANSWER, prompt=(brief := "keep these words " * 700))
    local.run(*local.reading(25), ANSWER, flags="-p --resume", prompt=TASK)
    assert breaks(server.requests)
    assert holds(server.requests[-1], brief)


def test_short_earlier_prompts_outlive_a_long_one(local, server):
    local.configure(context_size=8192)
    prompts = ["Never touch billing.", "a line of a long log " * 950, "Go on."]
    local.talk(ANSWER, ANSWER, *local.reading(6), ANSWER, prompts=prompts)
    assert "long log" not in flat(server.requests[-1])
    assert holds(server.requests[-1], "Never touch billing.")


def test_a_plan_outlives_a_shrink(local, server):
    local.configure(context_size=16_384)
    plan = "".join(f"{number}. Change this part of the shop, then test it.\n" for number in range(20))
    local.talk(say(plan), *local.reading(25), ANSWER, prompts=["Make a plan.", "Do all of that."])
    assert breaks(server.requests)
    assert holds(server.requests[-1], plan)


def test_hashes_after_plain_words_do_not_overflow(local, server):
    def counted(request):  # as real tokenisers do, nearly a token for each character of a hash
        return int(tokens(request) * 0.7 + 0.7 * len("".join(re.findall(r"[0-9a-f]{32,}", flat(request)))))

    local.configure(context_size=4096)
    for start in (1, 99):
        local.put(f"sums{start}", "\n".join(sha1(bytes([n])).hexdigest() for n in range(start, start + 60)))
    hashes = [bash("cat sums1"), bash("cat sums99")]
    steps = iter([*local.reading(3), *hashes, ANSWER])
    local.run(lambda request: Reply(frames(next(steps), input_tokens=counted(request), output_tokens=9)))
    assert max(map(counted, server.requests)) < 4096


def test_a_long_talk_is_shrunk_rarely_too(local, server):
    local.configure(context_size=16_384)
    local.talk(ANSWER, prompts=[f"{number} {'word ' * 400}" for number in range(80)])
    assert 1 <= breaks(server.requests) <= 6


def test_an_overflow_in_a_known_window_corrects_the_estimate(local, server):
    server.pages["/v1/models"] = listing(max_model_len=4096)
    steps = iter([*local.reading(12), ANSWER])

    def dense(request):  # it reports no usage, and counts far more tokens than were guessed
        return OVERFLOWS["vllm"] if tokens(request) * 2 > 4096 else Reply(frames(next(steps)))

    assert local.run(dense).code == 0
    assert 1 <= sum(tokens(request) * 2 > 4096 for request in server.requests) <= 3
