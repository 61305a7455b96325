import pytest
import torch
import transformers as hf

from tests.transformers_connector.tiny import (
    IMAGE_TOKEN,
    TEXT,
    VISION,
    from_config,
    hit,
    make_llava,
    on_each_call,
    prompt,
)

PLACEHOLDERS = 36


def picture(seed, *shape):
    return torch.randn(shape or (1, 3, 48, 48), generator=torch.Generator().manual_seed(seed))


def with_images(*offsets, length=100):
    tokens = prompt(length)
    for offset in offsets:
        tokens[0, offset : offset + PLACEHOLDERS] = IMAGE_TOKEN
    return tokens


def llava():
    return make_llava(), lambda tokens, seed: {"pixel_values": picture(seed)}


def gemma3():
    layers = {"head_dim": 16, "sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}
    config = hf.Gemma3Config(
        text_config=TEXT | layers, vision_config=VISION, mm_tokens_per_image=PLACEHOLDERS, image_token_index=IMAGE_TOKEN
    )
    model = from_config(hf.AutoModelForImageTextToText, config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model, lambda tokens, seed: {"pixel_values": picture(seed), "token_type_ids": (tokens == IMAGE_TOKEN).long()}


def qwen2_vl():
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4}
    config = hf.Qwen2VLConfig(text_config=TEXT | rope, vision_config=vision, image_token_id=IMAGE_TOKEN)
    return from_config(hf.AutoModelForImageTextToText, config), lambda tokens, seed: {
        "pixel_values": picture(seed, 144, 96),
        "image_grid_thw": torch.tensor([[1, 12, 12]]),
        "mm_token_type_ids": (tokens == IMAGE_TOKEN).long(),
    }


@pytest.mark.parametrize(("family", "before"), [(llava, 16), (gemma3, 0), (qwen2_vl, 0)])
def test_images_count_by_content_and_place(wrap, family, before):
    """With token types, not even the text `before` a new image is reused."""
    model, media = family()
    cached = wrap(model)

    def ask(offset, seed, length=100):
        tokens = with_images(offset, length=length)
        return hit(cached, tokens, **media(tokens, seed))

    assert [ask(20, seed=0), ask(20, seed=0)] == [0, 96]
    assert [ask(20, seed=1), ask(40, seed=0)] == [before, before]
    assert [ask(20, seed=0), ask(20, seed=1), ask(40, seed=0)] == [96, 96, 96]
    assert ask(20, seed=0, length=60) == before  # its third block is present, and ends inside the image
    assert ask(20, seed=0, length=66) == 64
    assert hit(cached, prompt(100)) == 32


def test_the_shape_of_an_image_counts(wrap):
    model, media = qwen2_vl()
    cached, tokens = wrap(model), with_images(20)
    grids = [torch.tensor([grid]) for grid in ([1, 12, 12], [1, 8, 18], [1, 8, 18])]
    assert [hit(cached, tokens, **media(tokens, 0) | {"image_grid_thw": grid}) for grid in grids] == [0, 0, 96]


def test_a_hit_spares_the_vision_encoder(wrap):
    cached, encoded = wrap(make_llava()), []
    for _ in range(2):
        with on_each_call(torch.nn.Conv2d.forward, encoded.append):
            cached.generate(with_images(20), pixel_values=picture(0), max_new_tokens=2)
        cached.store.flush()
    assert (len(encoded), cached.last.cached_tokens) == (1, 96)


def test_the_order_of_images_counts(wrap):
    cached, tokens, pair = wrap(make_llava()), with_images(18, 56), picture(0, 2, 3, 48, 48)
    assert [hit(cached, tokens, pixel_values=pixels) for pixels in (pair, pair, pair.flip(0))] == [0, 96, 16]


def test_beams_with_an_image(wrap):
    cached = wrap(make_llava())
    assert [hit(cached, with_images(20), pixel_values=picture(s), num_beams=2) for s in (0, 0, 1)] == [0, 96, 16]


def test_a_bypassed_call_keeps_its_image(wrap):
    cached, tokens = wrap(make_llava()), with_images(20)
    hit(cached, tokens, pixel_values=picture(0))
    padded = (torch.arange(100) > 2).long()[None]
    assert hit(cached, tokens, pixel_values=picture(0), attention_mask=padded, bypass="padding") == 0
    assert hit(cached, tokens, pixel_values=picture(0), vision_feature_layer=-1, bypass="arguments") == 0
    assert hit(cached, tokens.repeat(2, 1), pixel_values=picture(0, 2, 3, 48, 48), bypass="media") == 0


def test_a_prefix_that_attends_both_ways_is_bypassed(wrap):
    text = TEXT | {"model_type": "gemma", "head_dim": 16}
    vision = VISION | {"model_type": "siglip_vision_model"}
    config = hf.PaliGemmaConfig(
        text_config=text, vision_config=vision, image_token_index=IMAGE_TOKEN, projection_dim=64
    )
    cached, tokens = wrap(from_config(hf.AutoModelForImageTextToText, config)), with_images(0)
    for types in ({}, {"token_type_ids": torch.zeros_like(tokens)}):
        for _ in range(2):
            cached.generate(tokens, pixel_values=picture(0), max_new_tokens=1, **types)
            assert cached.last.bypass and not cached.last.cached_tokens
