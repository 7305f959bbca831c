"""ioattn.warmup, ioattn.forbid_compiles and the command. The C++ tests prove it complete."""

import json
import os
import subprocess
import sys
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch

import ioattn
from ioattn._native import _core
from ioattn.cli import main

BF16 = {"dtype": torch.bfloat16, "dim": 64}
GEMMA2 = {
    "hidden_size": 2304,
    "num_attention_heads": 8,
    "head_dim": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "attention_dropout": 0.0,
    "torch_dtype": "bfloat16",
}


#: Of Gemma 3 12B. As saved, it leaves out every field that has its default, such as head_dim.
GEMMA3 = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 3840,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_hidden_layers": 48,
        "sliding_window": 1024,
    },
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_size": 1152,
        "num_attention_heads": 16,
    },
}


@pytest.fixture
def models(monkeypatch):
    """What reaches the library, which still judges it: dtypes, dims and the options that are on."""
    seen, right = [], _core.warmup

    def spy(gpu, like, dim, v_dim, cache, bias, **options):
        others = [tensor.dtype for tensor in (cache, bias) if tensor is not None]
        seen.append((like.dtype, dim, v_dim, *others, *(name for name in options if options[name])))
        return right(gpu, like, dim, v_dim, cache, bias, **options)

    monkeypatch.setattr(_core, "warmup", spy)
    return seen


def test_the_cpu_has_nothing_to_compile_or_forbid():
    counts = ioattn.warmup(device="cpu", **BF16, cache_dtype=torch.float8_e4m3fn, training=True)
    assert (counts.kernels, counts.compiled, counts.from_disk) == (0, 0, 0)
    ioattn.forbid_compiles()
    try:
        ioattn.attention(*torch.randn(3, 1, 4, 2, 8))
    finally:
        ioattn.forbid_compiles(False)


@pytest.mark.parametrize("form", [dict, SimpleNamespace])
@pytest.mark.parametrize(
    ("config", "keywords", "expected"),
    [
        (GEMMA2, {}, (torch.bfloat16, 256, 256, "window", "softcap")),
        (
            GEMMA2,
            {"dtype": torch.float16, "dim": 32, "window": False, "mask": True},
            (torch.float16, 32, 32, "mask", "softcap"),
        ),
        (
            {"text_config": GEMMA2 | {"use_sliding_window": False}, "dtype": torch.float32},
            {},
            (torch.float32, 256, 256, "softcap"),
        ),
        (
            {"n_embd": 768, "n_head": 12, "attn_pdrop": 0.1},
            {"dtype": torch.float16, "training": True},
            (torch.float16, 64, 64, "dropout", "training"),
        ),
        (
            {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 128},
            {"dtype": torch.bfloat16},
            (torch.bfloat16, 192, 128),
        ),
        ({"attn_config": {"alibi": True}}, BF16, (torch.bfloat16, 64, 64, "alibi")),
    ],
)
def test_a_config_fills_in_what_keywords_leave_open(models, form, config, keywords, expected):
    ioattn.warmup(form(**config), device="cpu", **keywords)
    assert models == [expected]


@pytest.mark.parametrize(
    ("config", "keywords", "expected"),
    [
        (GEMMA3, {}, [(72, 72, "mask"), (256, 256, "window", "mask")]),
        (GEMMA3, {"dim": 64, "window": False, "mask": False}, [(64, 64)]),
        ({"model_type": "gemma4_text"}, {}, [(dim, dim, "window", "mask") for dim in (256, 512)]),
        ({"model_type": "gemma2"}, {}, [(256, 256, "window", "mask", "softcap")]),
        ({"model_type": "gpt_oss"}, {}, [(64, 64, "window", "mask", "sinks")]),
        ({"model_type": "deepseek_v3"}, {}, [(192, 128, "mask")]),
        ({"model_type": "t5"}, {}, [(64, 64, torch.bfloat16, "mask")]),
        (
            {"model_type": "bert"},
            {"training": True},
            [(64, 64, "mask", "dropout", "training", "functions")],
        ),
        (
            GEMMA3,
            {"training": True, "mask": False, "window": False},
            [(72, 72, "training"), (256, 256, "training", "functions")],
        ),
        ({"model_type": "vit"}, {"training": True}, [(64, 64, "mask", "training")]),
        ({"model_type": "bloom"}, {}, [(8, 8, "mask", "alibi")]),
    ],
    ids=lambda value: value.get("model_type", "") if isinstance(value, dict) else "",
)
def test_transformers_gives_the_real_layers(models, config, keywords, expected):
    auto = pytest.importorskip("transformers").AutoConfig
    for form in (config, SimpleNamespace(**config), auto.for_model(**deepcopy(config))):
        models.clear()
        before = repr(form)
        ioattn.warmup(form, device="cpu", dtype=torch.bfloat16, **keywords)
        assert models == [(torch.bfloat16, *layer) for layer in expected]
        assert repr(form) == before


def test_florence2_needs_no_kernel_that_depends_on_its_image(models):
    """Its channel attention has a head dim of 1024 here, which is more than any kernel takes."""
    harness = pytest.importorskip("transformers_harness")
    ioattn.transformers.register()
    config = harness.transformers.Florence2VisionConfig(
        depths=[1, 1], embed_dim=[16, 32], num_heads=[2, 2], num_groups=[2, 2], window_size=4
    )
    model = harness.transformers.Florence2VisionBackbone(config).eval()
    image = torch.randn(1, 3, 128, 128)
    expected = model(image).last_hidden_state
    warns = pytest.warns(UserWarning, match="leaves Florence2VisionChannelAttention to PyTorch")
    with warns, harness.using_ioattn(model) as calls:
        assert harness.distance(model(image).last_hidden_state, expected) < harness.ROUNDING
    whole = harness.transformers.Florence2Config(vision_config=config)
    ioattn.warmup(whole, device="cpu", dtype=torch.float32)
    assert {call["dims"] for call in calls} == {(8, 8), (16, 16)} < {seen[1:3] for seen in models}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_warms_the_function_of_a_compiled_packed_row(cli, tmp_path, monkeypatch, dtype):
    transformers = pytest.importorskip("transformers")
    ioattn.transformers.register()
    sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, dtype=dtype)
    config.save_pretrained(tmp_path)
    warmed, right = [], _core.warmup
    monkeypatch.setattr(
        _core, "warmup", lambda *a, **k: warmed.append(k["functions"]) or right(*a, **k)
    )
    done = cli("warmup", "--config", tmp_path / "config.json", "--training", "--device", "cpu")
    assert "--dim 32 --mask --training, and for a packed row: 0 kernels" in done.out
    ((code, captured),) = [functions.values() for functions in warmed]

    def backend(graph, _):
        (call,) = [node for node in graph.graph.nodes if "ioattn.attention" in str(node.target)]
        arguments = [*call.args, *call.kwargs.values()]
        assert code in arguments
        return graph

    model = transformers.AutoModel.from_config(config, attn_implementation="ioattn").train()
    torch.compiler.reset()
    model.compile(backend=backend, fullgraph=True)
    model(torch.ones(1, 9).long(), position_ids=torch.arange(9)[None] % 5)
    assert (captured.dtype, captured.dim()) == (torch.int64, 1)


@pytest.mark.parametrize(
    ("model_type", "reason"), [("gemma2", "is not installed"), ("homemade", "does not know it")]
)
def test_a_guess_is_called_one(models, monkeypatch, model_type, reason):
    pytest.importorskip("transformers")
    if reason == "is not installed":
        monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.warns(UserWarning, match=f"'{model_type}' are guessed .* transformers {reason}"):
        ioattn.warmup(GEMMA2 | {"model_type": model_type}, device="cpu")
    assert models == [(torch.bfloat16, 256, 256, "window", "mask", "softcap")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_prints_what_it_warms(cli, tmp_path, encoding):
    pytest.importorskip("transformers")
    (config := tmp_path / "config.json").write_text(json.dumps(GEMMA3), encoding)
    done = cli("warmup", "--config", config, "--device", "cpu")
    assert (done.status, done.err) == (0, "")
    assert done.out.splitlines()[:2] == [
        "--dtype bf16 --dim 72 --mask: 0 kernels",
        "--dtype bf16 --dim 256 --window --mask: 0 kernels",
    ]


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"dtype": None}, ValueError, "dtype is missing; pass it, or a config"),
        ({"dim": None, "config": {}}, ValueError, "dim is missing; the config has none"),
        ({"dim": 577}, ValueError, "dim is 577; it must be from 1 to 5"),
        ({"v_dim": 513}, ValueError, "v_dim is 513; it must be from 1 to 512"),
        ({"dim": 2**40}, ValueError, "dim is 1099511627776"),
        ({"v_dim": 0}, ValueError, "v_dim is 0"),
        ({"dtype": torch.int32}, ValueError, "dtype is int32"),
        ({"dtype": "bfloat16"}, TypeError, "dtype is of type str"),
        ({"cache_dtype": torch.float16}, ValueError, "cache_dtype is float16"),
        ({"cache_dtype": torch.float8_e5m2}, ValueError, "float8_e4m3fn"),
        ({"bias": torch.float16}, ValueError, "bias is float16; it must be float32 or the model's"),
        ({"bias": True}, TypeError, "bias is of type bool; it must be a torch.dtype"),
        ({"softcap": 50.0}, TypeError, "softcap is of type float; it must be a bool"),
        ({"device": "meta"}, ValueError, "device is meta"),
        ({"config": "config.json"}, TypeError, "config is of type str"),
        ({"config": {"dtype": "auto"}, "dtype": None}, ValueError, "config has dtype 'auto'"),
        ({"config": {"head_dim": "64"}, "dim": None}, TypeError, "config's head_dim is of type"),
    ],
)
def test_a_bad_argument_is_named(keywords, error, message):
    with pytest.raises(error, match=message):
        ioattn.warmup(**{"device": "cpu"} | BF16 | keywords)


def test_the_command_takes_a_config_and_flags(models, tmp_path, capsys):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(GEMMA2))
    flags = "--device cpu --no-window --cache-dtype e4m3 --bias fp32 --block-mask --v-dim 8"
    assert main(["warmup", "--config", str(config), *flags.split()]) == 0
    assert "nothing to compile" in capsys.readouterr().out
    dtypes = torch.float8_e4m3fn, torch.float32
    assert models == [(torch.bfloat16, 256, 8, *dtypes, "block_mask", "softcap")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("{", "not JSON"),
        ("[]", "JSON object"),
        ("{}", "dtype is missing"),
        ('{"model_type": 7}', "model_type is of type int"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "llama", "rope_theta": "N/A"}', "cannot build the config's llama"),
    ],
)
def test_the_command_refuses_a_bad_config(tmp_path, capsys, text, message):
    config = tmp_path / "config.json"
    if text:
        config.write_text(text)
    assert main(["warmup", "--device", "cpu", "--config", str(config)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


SERVER = """
import pytest, torch, ioattn
from ioattn._native import _core

def draw(*shape):
    return torch.randn(shape, dtype=torch.float16, device="cuda")

k, v = draw(2, 512, 2, 64), draw(2, 512, 2, 64)
for queries in (0, 1, 100, 512):
    q = draw(2, queries, 4, 64)
    for options in ({}, {"causal": True}, {"window": (63, 0)}):
        plain = ioattn.attention(q, k, v, return_lse=True, **options)
        cached = ioattn.attention_with_cache(q, k, v, 512, **options)
        torch.testing.assert_close(cached, plain[0], atol=4e-3, rtol=4e-3)
        ioattn.merge([plain[0]] * 2, [plain[1]] * 2)
with pytest.raises(RuntimeError, match="IOATTN_NO_COMPILE=1 forbids .*float16.*softcap"):
    ioattn.attention(q, k, v, softcap=30.0)
counts = ioattn.warmup(dtype=torch.float16, dim=64, window=True)
assert counts.kernels > 0 and _core.system_info().kernels_compiled == 0
"""


@pytest.mark.gpu
def test_the_command_serves_a_later_process_that_may_not_compile(tmp_path):
    environment = os.environ | {"IOATTN_CACHE_DIR": str(tmp_path), "IOATTN_NO_COMPILE": "1"}
    command = "-m ioattn warmup --device cuda --dtype fp16 --dim 64 --window"
    for arguments in (command.split(), ["-c", SERVER]):
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


MODEL_SERVER = """
import sys, torch, transformers, ioattn

ioattn.transformers.register()
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="ioattn").cuda()
ids = torch.randint(3, 90, (2, 40), device="cuda")
mask = torch.ones_like(ids)
mask[1, :9] = 0
for cache in ("dynamic", "static"):
    options = {"cache_implementation": cache, "disable_compile": True, "min_new_tokens": 3}
    assert model.generate(ids, attention_mask=mask, max_new_tokens=3, **options).shape == (2, 43)
"""


@pytest.mark.gpu
def test_a_config_serves_a_tokenizers_batch(tmp_path):
    pytest.importorskip("transformers")
    sizes = {"vocab_size": 90, "hidden_size": 96, "num_hidden_layers": 2, "sliding_window": 16}
    config = {"model_type": "mistral", "dtype": "bfloat16", "head_dim": 64, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    environment = os.environ | {"IOATTN_CACHE_DIR": str(tmp_path), "IOATTN_NO_COMPILE": "1"}
    command = ["-m", "ioattn", "warmup", "--device", "cuda", "--config", tmp_path / "config.json"]
    for arguments in (command, ["-c", MODEL_SERVER, tmp_path]):
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
