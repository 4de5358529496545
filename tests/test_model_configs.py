"""What config.json can say about RoPE, heads and windows."""

import msgspec
import pytest
from transformers import AutoConfig

from ferrule import FerruleError
from ferrule.models.families import FAMILIES
from tests.support import Oracle, editing, greedy, random_prompts, start, tiny_checkpoint

THETA = 500.0
SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": {
        "factor": 4.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 32},
}
YARN_OPTIONS = [
    {"factor": None},
    {"beta_fast": 4, "beta_slow": 0.5, "truncate": False},
    {"attention_factor": 0.8},
    {"mscale": 2.0, "mscale_all_dim": 0.7},
]


def check(llm, oracle, prompt_length=32):
    params = greedy(8, prompt_logprobs=1)
    oracle.check(llm.generate(random_prompts(prompt_length), params), params)


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_type", "type"])
@pytest.mark.parametrize("kind", SCALINGS)
def test_rope_scaling_holds_past_the_original_context(tmp_path, kind, spelling):
    rope = {"rope_type": kind, "rope_theta": THETA, **SCALINGS[kind]}
    oracle = Oracle(tiny_checkpoint(tmp_path, rope_parameters=rope, max_position_embeddings=128))
    if spelling != "rope_parameters":
        with editing(tmp_path / "config.json") as config:
            del config["rope_parameters"]
            config |= {"rope_theta": THETA, "rope_scaling": {spelling: kind, **SCALINGS[kind]}}
    check(start(tmp_path), oracle, prompt_length=100)


@pytest.mark.parametrize("options", YARN_OPTIONS)
def test_yarn_takes_its_optional_settings(tmp_path, options):
    rope = {"rope_type": "yarn", "rope_theta": THETA, **SCALINGS["yarn"] | options}
    oracle = Oracle(tiny_checkpoint(tmp_path, rope_parameters=rope, max_position_embeddings=128))
    check(start(tmp_path), oracle, prompt_length=100)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_field_that_is_left_out_has_the_default_that_transformers_gives_it(family):
    theirs = vars(type(AutoConfig.for_model(family))).get("__dataclass_fields__")
    unread = {"num_key_value_heads"} if family.startswith("deepseek") else set()
    for field in msgspec.structs.fields(FAMILIES[family]):
        if not field.required and field.name in theirs and field.name not in unread:
            assert field.default == theirs[field.name].default, field.name


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_scaling_given_as_an_override_keeps_the_checkpoints_theta(tmp_path, key):
    def save(name, **scaling):
        rope = {"rope_type": "default", "rope_theta": THETA} | scaling
        return tiny_checkpoint(tmp_path / name, rope_parameters=rope)

    linear = {"rope_type": "linear", "factor": 2.0}
    check(start(save("plain"), hf_overrides={key: linear}), Oracle(save("scaled", **linear)))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": {"rope_type": "spiral", "rope_theta": THETA}},
        {"rope_scaling": {"type": "spiral", "factor": 2.0}},
    ],
)
def test_an_unknown_rope_type_is_refused_by_name(folder, rope):
    with editing(folder / "config.json") as config:
        del config["rope_parameters"]
        config |= rope
    with pytest.raises(FerruleError, match="spiral"):
        start(folder)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize(("written", "meant"), [(32, 32), (None, 16)])
def test_head_dim_is_the_configs_or_else_the_width_over_the_heads(tmp_path, family, written, meant):
    oracle = Oracle(tiny_checkpoint(tmp_path, family, head_dim=meant))
    with editing(tmp_path / "config.json") as config:
        config["head_dim"] = written
    check(start(tmp_path), oracle)


FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {}),
        ("mistral", {"sliding_window": None}),
        ("ministral", {"layer_types": [SLIDING, FULL]}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
        ("qwen2", {"use_sliding_window": False, "max_window_layers": 0}),
        ("qwen3", {"use_sliding_window": True, "layer_types": [SLIDING, FULL]}),
        ("qwen3", {"use_sliding_window": True, "layer_types": [FULL, FULL]}),
    ],
)
def test_the_window_is_decided_for_each_layer(tmp_path, any_platform, family, settings):
    settings = {"sliding_window": 8} | settings
    oracle = Oracle(tiny_checkpoint(tmp_path, family, **settings))
    with editing(tmp_path / "config.json") as config:  # as published, not as transformers saves it
        config.pop("layer_types", None)
        config |= settings
    check(start(tmp_path, platform=any_platform, max_num_batched_tokens=13), oracle)
