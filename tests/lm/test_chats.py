"""Chats, against token sequences written out by hand."""

import random

import numpy as np
import pytest

from crossent.evaluate import score_text
from lm.tiny import CHATML, chat_tokenizer, encode, language_model, own_surprisal, random_words

MODEL = language_model(vocab_size=272, max_position_embeddings=256)
TOKENIZER = chat_tokenizer()


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


def score(record, template=CHATML, **options):
    return score_text(MODEL, record, tokenizer=chat_tokenizer(template), **options)


def reply_nats(prompt, reply, context=256):
    reply = encode(TOKENIZER, reply)
    ids = encode(TOKENIZER, prompt) + reply
    return own_surprisal(MODEL, ids[-context - 1 :])[-len(reply) :].sum()


def asked(question):
    return f"<|go|>user\n{question}<|end|>\n<|go|>assistant\n"


@pytest.mark.parametrize("context", [256, 30])
def test_each_of_the_assistants_turns_is_scored(context):
    rng = random.Random(0)
    chats = [[random_words(rng, 1, 4) for _ in range(rng.randint(2, 7))] for _ in range(12)]
    result = score([chat(*contents) for contents in chats], context=context)
    for contents, document in zip(chats, result.by_document, strict=True):
        history, nats = "", 0
        for question, answer in zip(contents[::2], contents[1::2], strict=False):
            nats += reply_nats(history + asked(question), answer + "<|end|>\n", context)
            history += asked(question) + answer + "<|end|>\n"
        assert document.nats == pytest.approx(nats, rel=1e-6)
        assert document.scored_bytes == len("".join(contents[1::2]))
        scored = [span.text for span in document.spans("word") if span.nats is not None]
        assert "".join(scored) == "".join(answer + "<|end|>\n" for answer in contents[1::2])
    assert bool(result.truncated_prompts) == (context == 30)


def test_the_tokens_that_a_template_marks_as_generated():
    marked = CHATML.replace(
        "{{ m.content }}<|end|>\n",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>\n{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>\n{% endif %}",
    )
    messages = [{"role": "system", "content": "Be brief."}, *chat("a", "b c", "d", "")["messages"]]
    own = chat_tokenizer(marked).apply_chat_template(messages, return_assistant_tokens_mask=True)
    (document,) = score({"messages": messages}, marked).by_document
    assert document.tokens.ids.tolist() == own["input_ids"]
    np.testing.assert_array_equal(document.scored, own["assistant_masks"])


def test_a_template_that_hides_earlier_reasoning():
    content = "{{ m.content if loop.last else m.content.split('|')[-1] }}"
    found = score(chat("a", "hm|b", "c", "so|d"), CHATML.replace("{{ m.content }}", content))
    first = reply_nats(asked("a"), "hm|b<|end|>\n")
    second = reply_nats(asked("a") + "b<|end|>\n" + asked("c"), "so|d<|end|>\n")
    assert found.nats == pytest.approx(first + second, rel=1e-6)


def test_a_template_that_ends_a_finished_chat():
    template = CHATML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}")
    assert score(chat("a", "b", "c", "d"), template).nats == score(chat("a", "b", "c", "d")).nats


def test_a_template_that_opens_a_reply_only_when_asked():
    found = score(chat("a", "b"), CHATML.replace("assistant\n", "assistant\n[think]"))
    assert found.nats == pytest.approx(reply_nats(asked("a") + "[think]", "b<|end|>\n"), rel=1e-6)


def test_tools_and_calls():
    calls = "{{ m.content }}{% for call in m.tool_calls %}{{ call.function.name }}(){% endfor %}"
    template = "{{ tools[0].function.name }}:" + CHATML.replace("{{ m.content }}", calls)
    tool = {"type": "function", "function": {"name": "look"}}
    record = chat("a", None) | {"tools": [tool]}
    record["messages"][1]["tool_calls"] = [tool]
    expected = reply_nats("look:" + asked("a"), "look()<|end|>\n")
    assert score(record, template).nats == pytest.approx(expected, rel=1e-6)


def test_a_turn_of_only_calls_counts_their_bytes():
    calls = "{{ m.content }}{% for call in m.tool_calls %}{{ call.function.name }}(){% endfor %}"
    record = chat("a", None)
    record["messages"][1]["tool_calls"] = [{"type": "function", "function": {"name": "天气"}}]
    result = score(record, CHATML.replace("{{ m.content }}", calls))
    assert result.scored_bytes == len("天气()".encode())


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        (chat("a", "b"), None, "document 1 is a chat, but the tokenizer has no chat template"),
        (chat("a", "b"), "{{ raise_exception('no system') }}", "message 2 does not .*: no system"),
        (chat("a", "b"), "{{ messages[0].content }}", "where the reply begins"),
        (chat("a", "b" * 300), CHATML, "message 2 has 302 tokens, but the context is 256"),
    ],
)
def test_mistakes(record, template, message):
    with pytest.raises(ValueError, match=message):
        score(record, template)
