import pytest
import torch
from texts import CAUSAL, SOUNDS, name_of, random_network

import lmtrain
from lmtrain import UserError
from lmtrain.text.generation import continue_prompts

PROMPTS = [[3], [5, 6, 7, 8, 9], list(range(1, 30)), [4] * 12]


@pytest.mark.parametrize("config", CAUSAL[:7] + CAUSAL[-1:], ids=name_of)
@torch.no_grad()
def test_a_batch_past_the_context_equals_full_passes_over_each_row_alone(config):
    network = random_network(config)

    def alone(prompt, end):
        window, new = prompt[-12:], []
        while len(new) < 20 and (token := int(network(torch.tensor([window]))[0, -1].argmin())) != end:
            new.append(token)
            window = [*window, token] if len(window) < 12 else [*window, token][-6:]
        return new

    end = alone(PROMPTS[1], None)[4]  # so that some rows end early
    steps = list(continue_prompts(network, PROMPTS, 12, {end}, 20, lambda logits: logits.argmin(-1)))
    assert [[step[row] for step in steps if row in step] for row in range(4)] == [alone(row, end) for row in PROMPTS]


def test_the_models_learn_to_go_on_and_a_line_ends(language_model, recursive_model):
    prompts, expected = [f"the {animal}" for animal in SOUNDS], [f"the {a} {sound}" for a, sound in SOUNDS.items()]
    for run in (language_model, recursive_model):
        assert lmtrain.load(run).generate(prompts * 20, max_tokens=1, temperature=0) == expected * 20
    assert len(lmtrain.load(recursive_model).generate("the owl", max_tokens=500, seed=0)) < 80


def test_a_seed_repeats_the_text_and_the_stream_is_the_same(language_model):
    model = lmtrain.load(language_model)
    text = model.generate("the", max_tokens=60, seed=1)
    assert "the" + "".join(model.stream("the", max_tokens=60, seed=1)) == text
    assert len({text, *(model.generate("the", max_tokens=60, seed=seed) for seed in (2, None, None))}) == 4
    assert model.generate("the", top_k=1) == model.generate("the", top_p=1e-6) == model.generate("the", temperature=0)


@pytest.mark.parametrize("prompt", ["", "漢字🙂\x00", "<|endoftext|>", "the cat purrs " * 99])
def test_any_prompt_works(language_model, prompt):
    text = lmtrain.load(language_model).generate(prompt, max_tokens=30, seed=0)
    assert text.startswith(prompt)
    assert len(text) >= len(prompt) + 30


@pytest.mark.parametrize("options", [{"temperature": -1}, {"top_p": 0}, {"top_k": 0}, {"max_tokens": -1}])
def test_a_bad_option_is_refused_at_once(language_model, options):
    with pytest.raises(UserError, match=f"{next(iter(options))}=.* is not allowed"):
        lmtrain.load(language_model).stream("the", **options)


def test_an_unknown_option_is_refused_with_the_known_ones(language_model):
    with pytest.raises(UserError, match=r"no option max_new_tokens\. Did you mean max_tokens\? The options are"):
        lmtrain.load(language_model).generate("the", max_new_tokens=2)


def test_an_option_that_is_left_out_or_none_has_its_documented_default(language_model):
    model = lmtrain.load(language_model)
    text = model.generate("the", seed=1, max_tokens=200, temperature=0.8, top_p=1.0, stop=(), repetition_penalty=1.0)
    assert model.generate("the", seed=1) == text
    assert model.generate("the", seed=1, max_tokens=None, temperature=None, top_k=None, stop=None) == text
    assert "the" + "".join(model.stream("the", seed=1)) == text


def test_a_mistyped_table_option_names_the_nearest(language_model, masked_model):
    for method in (lmtrain.load(language_model).score, lmtrain.load(masked_model).embed):
        with pytest.raises(UserError, match=r"no option text_colum\. Did you mean text_column\?"):
            method(["the owl"], text_colum="body")


def test_fill_uses_both_sides_and_keeps_the_rest_as_typed(masked_model):
    model = lmtrain.load(masked_model)
    for animal, sound in SOUNDS.items():
        assert (
            model.fill(f"the <mask> {sound} at 3")
            == model.fill(f"the {animal} <mask> at 3")
            == f"the {animal} {sound} at 3"
        )
    filled = model.fill("<mask>é  \n" + "x " * 99 + "<mask><mask>")
    assert "é  \n" + "x " * 99 in filled
    assert "<mask>" not in filled
    with pytest.raises(UserError, match="has no <mask>"):
        model.fill("the [MASK] purrs")
