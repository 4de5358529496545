"""Models that run through transformers' modules. test_models.py holds their outputs to its own."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from ferrule import FerruleError
from tests.support import Oracle, editing, greedy, internals, random_prompts, start, tiny_checkpoint
from tests.support.checkpoints import SIZES
from tests.support.families import YARN, row_checkpoint
from tests.support.graphs import GraphPlatform
from tests.support.static import StaticAttention, StaticExperts


def operations(llm, name):
    return [each for each in internals.worker(llm).model.operations() if each.name == name]


@pytest.mark.parametrize("row", ["gpt_oss", "gemma2", "qwen2_moe", "deepseek_v3"])
def test_a_family_gives_the_same_by_this_route(tmp_path, row):
    """These bring sinks, transposed experts, caps, a window that is not passed on, narrow keys."""
    llm = start(row_checkpoint(tmp_path, row), model_impl="transformers", max_num_batched_tokens=9)
    params = greedy(6, prompt_logprobs=1)
    Oracle(tmp_path).check(llm.generate(random_prompts(30, 5), params), params)
    assert len(operations(llm, "experts")) == {"gemma2": 0, "deepseek_v3": 1}.get(row, 2)
    assert not operations(llm, "qkv")


def test_layers_that_share_keys_and_values_take_no_memory_of_their_own(tmp_path):
    llm = start(row_checkpoint(tmp_path, "gemma3n_text"), kv_cache_memory_bytes=2**20)
    first, second, third, fourth = operations(llm, "attention")
    assert (third.shares, fourth.shares) == (first, second)
    assert [group.width for group in internals.limits(llm).groups] == [1, 1]
    assert internals.limits(llm).num_blocks == 2**20 // (16 * 2 * 2 * 16 * 4)


def test_compiling_meets_each_kind_of_kernel_and_runs_none_of_the_modules(tmp_path, site):
    met = set()

    @contextlib.contextmanager
    def compiling():
        def note(kernel, *arguments):
            met.add(type(kernel))
            return arguments[0]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.nn.Linear, "forward", None)
            for kernel in StaticAttention, StaticExperts:
                patch.setattr(kernel, "__call__", note)
            yield

    name = site.add_platform(GraphPlatform(compiling=compiling))
    llm = start(
        row_checkpoint(tmp_path, "phimoe"), platform=name, max_num_batched_tokens=8, max_num_seqs=2
    )
    assert met == {StaticAttention, StaticExperts}
    Oracle(tmp_path).check(llm.generate(random_prompts(9), greedy(3)), greedy(3))


def test_experts_that_gate_in_another_way_stay_transformers_own(tmp_path, site):
    platform = GraphPlatform()
    row_checkpoint(tmp_path, "phimoe", hidden_act="relu")
    llm = start(tmp_path, platform=site.add_platform(platform))
    Oracle(tmp_path).check(llm.generate(random_prompts(9), greedy(3)), greedy(3))
    assert not operations(llm, "experts")
    assert not platform.graphs.captured


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.long)])
def test_a_real_model_passes_the_check_in_16_bits(dtype):
    llm = start("openai-community/gpt2", dtype=dtype)
    (output,) = llm.generate("One, two, three, four,", greedy(2))
    assert output.outputs[0].text == " five,"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_mixes_tokens_outside_its_attention_is_refused(tmp_path, dtype):
    tiny_checkpoint(tmp_path, "recurrent_gemma", num_hidden_layers=3, head_dim=...)
    with pytest.raises(FerruleError, match="other logits on ferrule's cache"):
        start(tmp_path, dtype=dtype)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layer_types has 'conv'"),
        ("gptj", {"rotary_dim": 8, "head_dim": ...}, "does not leave its attention to"),
        ("bert", {}, "mask is not causal"),
        ("roberta", {"pad_token_id": 0, "is_decoder": True}, "number positions from zero"),
        ("llama4_text", {"no_rope_layer_interval": 2}, "counts its tokens' positions"),
    ],
)
def test_what_cannot_run_on_the_cache_is_refused_with_the_cause(tmp_path, family, settings, cause):
    with pytest.raises(FerruleError, match=cause):
        start(tiny_checkpoint(tmp_path, family, **settings), model_impl="transformers")


@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_theta": 50.0}, {"rope_type": "default", "rope_theta": 50.0}),
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 300.0}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 300.0}),
    ],
)
def test_overrides_of_rope_mean_what_they_do_for_a_family(tmp_path, overrides, meant):
    def save(name, rope):
        return tiny_checkpoint(
            tmp_path / name, "olmo2", rope_parameters=rope, max_position_embeddings=128
        )

    given, plain = (
        copy.deepcopy(overrides),
        save("plain", {"rope_type": "default", "rope_theta": 300.0}),
    )
    llm = start(plain, hf_overrides=given)
    Oracle(save("meant", meant)).check(llm.generate(random_prompts(60), greedy(3)), greedy(3))
    assert given == overrides
    assert llm.limits.max_model_len == 128 * meant.get("factor", 1)


def test_models_load_in_several_threads_at_once(tmp_path):
    oracle = Oracle(row_checkpoint(tmp_path, "gpt2", tie_word_embeddings=True))
    with ThreadPoolExecutor(3) as pool:
        llms = list(
            pool.map(lambda dtype: start(tmp_path, dtype=dtype), ["bfloat16", "float32"] * 3)
        )
    assert torch.get_default_dtype() == torch.float32
    oracle.check(llms[-1].generate(random_prompts(9), greedy(3)), greedy(3))


def test_the_text_model_runs_beside_a_vision_tower(tmp_path):
    tower = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
    config = AutoConfig.for_model("mistral3", text_config=dict(SIZES), vision_config=tower)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    (prompt,) = random_prompts(20)
    (output,) = start(tmp_path, skip_tokenizer_init=True).generate(prompt, greedy(1))
    expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max().item()
    assert output.outputs[0].cumulative_logprob == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda weight: weight.to(torch.int8), "is torch.int8, .* use the unquantised"),
        (lambda weight: weight[:-1].clone(), "c_fc.weight in .* but config.json calls for"),
        (lambda weight: weight * torch.nan, "not finite"),
    ],
)
def test_damaged_weights_are_refused_with_the_cause(tmp_path, damage, cause):
    with editing(row_checkpoint(tmp_path, "gpt2") / "model.safetensors") as tensors:
        name = "transformer.h.1.mlp.c_fc.weight"
        tensors[name] = damage(tensors[name])
    with pytest.raises(FerruleError, match=cause):
        start(tmp_path)


def test_no_weight_is_left_random(tmp_path):
    with editing(row_checkpoint(tmp_path, "gpt2") / "model.safetensors") as tensors:
        del tensors["transformer.h.1.mlp.c_fc.weight"]
    with pytest.raises(FerruleError, match=r"no tensor transformer\.h\.1\.mlp\.c_fc\.weight"):
        start(tmp_path)


def test_a_checkpoints_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache")
    )
    folder, ran = tiny_checkpoint(tmp_path / "acme", "olmo2"), tmp_path / "ran"
    oracle = Oracle(folder)
    (folder / "acme.py").write_text(
        f"import transformers\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(transformers.Olmo2Config):\n    model_type = 'acme'\n"
        "class Model(transformers.Olmo2ForCausalLM):\n    config_class = Config\n"
    )
    with editing(folder / "config.json") as config:
        config["model_type"] = "acme"
        config["auto_map"] = {"AutoConfig": "acme.Config", "AutoModelForCausalLM": "acme.Model"}
    with pytest.raises(FerruleError, match="trust_remote_code"):
        start(folder)
    assert not ran.exists()
    oracle.check(start(folder, trust_remote_code=True).generate([5, 6], greedy(2)), greedy(2))


def test_dummy_weights_need_only_a_config(tmp_path):
    (row_checkpoint(tmp_path, "phimoe") / "model.safetensors").unlink()
    (output,) = start(tmp_path, load_format="dummy").generate([5, 6], greedy(3))
    assert torch.tensor(output.outputs[0].cumulative_logprob).isfinite()


def test_the_route_can_be_ruled_out(tmp_path):
    with pytest.raises(FerruleError, match="no family has model_type 'gpt2'"):
        start(row_checkpoint(tmp_path, "gpt2"), model_impl="vllm")
