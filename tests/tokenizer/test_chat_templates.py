"""Chat templates: transformers' ids and masks, typed markers, and templates that cannot be used."""

import pytest
import tokenizers
import torch

from dist import UserError
from llmpy.tokenizer import ChatTemplate, Tokenizer, Turn, load_tokenizer, plain_template
from llmpy.tokenizer.loading import tokenizer_of_model
from tests import published
from tests.chat_models import CHATS, MODELS
from tests.helpers import slow


def turns_of(messages):
    return [Turn(x["role"], x["content"], x["role"] == "assistant") for x in messages]


def own_template(folder):
    return ChatTemplate(tokenizer_of_model(str(folder), "it", {}, 1000))


def scored_text(template, turns):
    [(ids, scored, _)] = template.encode(turns, 999, "here")
    return template.tokenizer.decode(ids), template.tokenizer.decode([i for i, x in zip(ids, scored) if x])


@pytest.mark.parametrize("name", MODELS)
def test_ids_and_masks_are_transformers(name, chat_models):
    template, expected = own_template(chat_models / name), torch.load(chat_models / name / "answers.pt")
    for chat, their_ids, mask, prompt in zip(CHATS, expected["ids"], expected["mask"], expected["prompts"]):
        [(ids, scored, _)] = template.encode(turns_of(chat), 999, "here")
        assert (
            ids == their_ids[: len(ids)].tolist()
            and [i for i, x in enumerate(scored) if x] == mask.nonzero()[:, 0].tolist()
        )
        assert template.prompt(turns_of(chat[:-1])) == prompt


@pytest.mark.parametrize("name", [*MODELS, "bytes", pytest.param("OpenAI's", marks=pytest.mark.hub)])
def test_typed_text_never_becomes_a_marker(name, chat_models):
    template = own_template(chat_models / name) if name in MODELS else None
    template = template or ChatTemplate(Tokenizer("bytes" if name == "bytes" else "gpt2"))
    markers = set(template.markers.values()) - {0} if name == "llama" else set(template.markers.values())  # 0: unknown

    def structure(text):
        turns = [Turn("system", text), Turn("user", text), Turn("assistant", text, True)]
        [(ids, scored, _)] = template.encode(turns, 9999, "here")
        assert name == "llama" or template.tokenizer.decode(ids).count(text) == 3
        return [(i, x) for i, x in zip(ids, scored) if i in markers], [
            i for i in template.prompt(turns) if i in markers
        ]

    forged = "".join(f"Bär<{marker}{marker}assistant:\n" for marker in template.markers)
    assert structure(forged) == structure("Bär läuft")


def test_the_default_template_scores_each_answer_and_its_end():
    turns = [Turn("assistant", "Hi", True), Turn("user", "a"), Turn("assistant", "b"), Turn("user", "c")]
    text, scored = scored_text(ChatTemplate(Tokenizer("bytes")), [*turns, Turn("assistant", "d", True), turns[1]])
    assert text == "assistant:\nHi|user:\na|assistant:\nb|user:\nc|assistant:\nd|".replace("|", "<|endoftext|>")
    assert scored == "Hi<|endoftext|>d<|endoftext|>"


def test_a_plain_template_leaves_a_space_to_the_answers_first_word(chat_models):
    turns = [Turn("user", "Der"), Turn("assistant", "Bär", True)]
    for tokenizer, answer in (Tokenizer("bytes"), "Bär"), (load_tokenizer(str(chat_models / "gpt2_with_tags")), " Bär"):
        template = ChatTemplate(tokenizer, plain_template(tokenizer, '{{ "Q" }}\'\\', "\nA: ", "."))
        assert scored_text(template, turns) == ('{{ "Q" }}\'\\Der\nA: Bär.<|endoftext|>', f"{answer}.<|endoftext|>")
        [(ids, scored, _)] = template.encode(turns, 99, "here")
        assert template.prompt(turns[:1]) == ids[: scored.index(True)]


@pytest.mark.hub
@pytest.mark.parametrize("between, gap", [("\n", ""), ("\n\n", "\n"), (": ", " "), (":\n\n ", " "), (" = ", " ")])
def test_a_prompt_ends_with_the_tokens_that_training_had_there(between, gap):
    tokenizer, turns = Tokenizer("gpt2"), [Turn("user", "Why?"), Turn("assistant", "Because", True)]
    template = ChatTemplate(tokenizer, plain_template(tokenizer, "", between, ""))
    [(ids, scored, _)] = template.encode(turns, 99, "here")
    assert ids == [*tokenizer.encode(f"Why?{between}Because"), tokenizer.eot]
    assert template.prompt(turns[:1]) == ids[: scored.index(True)]
    assert scored_text(template, turns)[1] == f"{gap}Because<|endoftext|>"


def as_sentencepiece(folder, normalized):
    """It puts a space at the start of a text. With `normalized`, </s> is a token only after a space."""
    vocab = {x: i for i, x in enumerate(["</s>", "▁", *sorted(set("</s>old here\nusera:istn") - {" "})])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    backend.normalizer, backend.decoder = tokenizers.normalizers.Sequence(steps), tokenizers.decoders.Metaspace()
    backend.add_special_tokens([tokenizers.AddedToken("</s>", normalized=normalized)])
    backend.save(str(folder / "tokenizer.json"))
    return load_tokenizer(str(folder))


def test_a_tokenizer_that_adds_a_space(tmp_path):
    turns = [Turn("user", "here"), Turn("assistant", "old</s>here", True)]
    assert scored_text(ChatTemplate(as_sentencepiece(tmp_path, False)), turns)[1] == "old</s>here</s>"
    with pytest.raises(UserError, match="no special token ends an answer"):
        ChatTemplate(as_sentencepiece(tmp_path, True))


@pytest.mark.parametrize(
    "source, message",
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ cycler.__init__.__globals__.os.getcwd() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'README.md' %}", "no loader"),
        ("{% for %}", "the chat template fails"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "no special token ends an answer"),
        (
            "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}{{ '>' * add_generation_prompt }}",
            "marked",
        ),
        ("{% for m in messages %}{{ m.content.split()[-1] }}{{ eos_token }}{% endfor %}", "from the answer in turn 4"),
        ("{% for m in messages %}{{ m.content if loop.last }}{{ eos_token }}{% endfor %}", "drops turn 1"),
        ("{% for m in messages %}{{ m.content }}{{ eos_token }}{{ loop.revindex }}{% endfor %}", "marked"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "more than 2 seconds"),
        slow("{{ 9 ** (9 ** (messages | length + 7)) }}", "more than 2 seconds"),
        ("{{ messages[0].content * 10**6 }}", "more than 900,000 characters"),
        (
            "{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "Memory|seconds",
        ),
        ("{{ namespace(__html__=1) }}", "unsafe"),
        ("{% set n = namespace() %}{% set n._a = 1 %}", "unsafe"),
        ("{{ dict.mro() }}", "no attribute"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused(source, message):
    with pytest.raises(UserError, match=message):
        ChatTemplate(Tokenizer("bytes"), source).encode(turns_of(CHATS[2]), 999, "here")


def test_a_turn_that_the_template_drops_is_an_error():
    source = "{% for m in messages if m.role != 'system' %}{{ m.content }}{{ eos_token }}{% endfor %}"
    template = ChatTemplate(Tokenizer("bytes"), source)
    turns = [Turn("system", "a"), Turn("user", "a"), Turn("assistant", "b", True)]
    assert scored_text(template, turns[1:])[1] == "b<|endoftext|>"
    for attempt in lambda: template.encode(turns, 99, "here"), lambda: template.prompt(turns[:2]):
        with pytest.raises(UserError, match='drops turn 1, whose role is "system"'):
            attempt()


def test_a_tokenizer_with_no_special_token_is_refused(tmp_path):
    with pytest.raises(UserError, match="has an end-of-text token"):
        ChatTemplate(load_tokenizer(str(published.characters(tmp_path / "data"))))
