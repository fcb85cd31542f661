"""`matmill pack` on fp8, GPTQ and AWQ checkpoints, and what it says that it left alone."""

import json

import numpy as np
import pytest
from memory import write_gguf
from support import assert_same_bits, random

import matmill as mm
from matmill.cli.main import main
from matmill.weights.files.container import Member


@pytest.fixture
def packed(tmp_path, monkeypatch):
    """Runs the command on a folder with these tensors and this `quantization_config`."""
    monkeypatch.setenv("COLUMNS", "200")

    def run(tensors, settings=None, options="", file="config.json"):
        mm.save(tmp_path / "model.safetensors", tensors)
        if settings is not None:
            content = {"quantization_config": settings} if file == "config.json" else settings
            (tmp_path / file).write_text(json.dumps(content), "utf-8-sig")
        main(["pack", str(tmp_path), str(tmp_path / "out"), *options.split()])
        return mm.load(tmp_path / "out")

    return run


def in_words(codes, bits, order=None):
    """Along the last axis. The i-th place of a word gets the code `order[i]`."""
    order = order or range(32 // bits)
    codes = codes.astype("u4").reshape(len(codes), -1, len(order))
    return sum(codes[..., j] << bits * i for i, j in enumerate(order)).view("i4")


def quantized(rng, method, bits=4, k=96, size=32, less=1, borrows=False):
    """A layer's tensors, and its values."""
    groups = np.arange(k) // size
    codes, points = (rng.integers(0, 1 << bits, (rows, 24)) for rows in (k, groups[-1] + 1))
    points[0, :2] = 0, (1 << bits) - 1
    scales = rng.uniform(0.01, 0.1, points.shape).astype("f2")
    if method == "awq":
        words, zeros = (in_words(x, bits, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, points))
    else:
        words, zeros = in_words(codes.T, bits).T, in_words((points - less) % (1 << bits), bits)
    if borrows:
        zeros = in_words(points, bits) - in_words(np.ones_like(points), bits)
    tensors = {"a.qweight": words, "a.qzeros": zeros, "a.scales": scales, "a.bias": scales[0]}
    if method == "gptq":
        tensors["a.g_idx"] = groups.astype("i4")
    return tensors, (codes - points[groups]).astype("f4") * scales[groups].astype("f4")


@pytest.mark.parametrize(
    ("method", "layout", "settings"),
    [
        ("gptq", {}, None),
        ("gptq", {"bits": 8}, {"quant_method": "gptq", "desc_act": True}),
        ("gptq", {"size": 96}, {"quant_method": "gptq", "group_size": -1}),
        ("gptq", {"size": 64, "less": 0}, {"checkpoint_format": "gptq_v2"}),
        ("gptq", {"borrows": True}, {"meta": {"quantizer": ["gptqmodel:2.0.0"]}}),
        ("awq", {}, None),
        ("awq", {"size": 64}, {"quant_method": "awq", "version": "GEMM", "group_size": 64}),
    ],
)
@pytest.mark.parametrize("file", ["config.json", "quantize_config.json"])
def test_gptq_and_awq_keep_their_values(packed, rng, method, layout, settings, file):
    tensors, values = quantized(rng, method, **layout)
    result = packed(tensors | {"head": values}, settings, "--format q8_0", file)
    assert sorted(result) == ["a.bias", "a.weight", "head"]
    np.testing.assert_array_equal(result["a.weight"].unpack(), values, strict=True)
    assert result["head"].format == "q8_0"


ONES = np.ones((24, 96))


@pytest.mark.parametrize(
    ("message", "method", "changes", "settings"),
    [
        ("g_idx does not name one of 3", "gptq", {"a.g_idx": np.arange(96) % 4}, None),
        ("'marlin' of gptq", "gptq", {}, {"quant_method": "gptq", "checkpoint_format": "marlin"}),
        ("'gemv' of awq", "awq", {}, {"quant_method": "awq", "version": "gemv"}),
        ("scheme 'eetq'", "awq", {}, {"quant_method": "eetq"}),
        ("do not fit gptq", "awq", {}, {"quant_method": "gptq"}),
        ("lacks the qzeros", "awq", {"a.qzeros": None}, None),
        ("variant with scaled_zeros", "awq", {"a.scaled_zeros": ONES}, None),
        ("GPTQ with 2 bits", "gptq", {"a.scales": ONES[:3, :48], "a.qweight": ONES[:6, :48]}, None),
        ("group_size of a config", "awq", {"a.qweight": np.ones((90, 3), "i4")}, None),
        ("and so is 'a.qweight'", "awq", {"a.weight": ONES}, None),
    ],
)
def test_other_variants_are_refused_by_name(
    packed, rng, tmp_path, capsys, message, method, changes, settings
):
    tensors = quantized(rng, method)[0] | changes
    tensors = {name: x for name, x in tensors.items() if x is not None}
    tensors["a.qweight"] = tensors["a.qweight"].astype("i4")
    with pytest.raises(SystemExit, match="1"):
        packed(tensors, settings)
    error = capsys.readouterr().err
    assert "tensor 'a.weight'" in error
    assert message in error
    assert not (tmp_path / "out").exists()
    copied = packed(tensors | {"b": ONES}, settings, "--exclude a.weight --format q4_0")
    for name, tensor in tensors.items():
        assert_same_bits(copied[name], tensor)


@pytest.mark.parametrize(
    "tensors",
    [
        {"a.weight": ONES.astype("i1"), "a.weight_scale": ONES[:, :2]},
        {"a.weight": ONES.astype("u1"), "a.weight.absmax": ONES[0]},
        {"a.weight_packed": ONES.astype("i4"), "a.weight_scale": ONES},
        {"a.up_blocks": ONES.astype("u1"), "a.up_scales": ONES.astype("u1")},
        {"a.weight": ONES.astype("float8_e4m3fn"), "a.scale": 1.0, "a.weight_zero_point": 1},
    ],
)
def test_other_schemes_are_refused_by_name(packed, capsys, tensors):
    with pytest.raises(SystemExit, match="1"):
        packed(tensors | {"b": ONES}, {"quant_method": "other"})
    assert "the scheme 'other' of its" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "shape", "block", "settings"),
    [
        ("weight_scale_inv", (2, 3), (128, 128), None),
        ("weight_scale_inv", (3, 6), (64, 48), {"weight_block_size": [64, 48]}),
        ("weight_scale", (), (160, 288), None),
        ("weight_scale", (160, 1), (1, 288), None),
        ("weight_scale", (160,), (1, 288), None),
        ("scale", (160, 9), (1, 32), None),
    ],
)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_is_packed_with_its_scales(packed, rng, name, shape, block, settings, dtype):
    codes, scales = random(rng, (160, 288), dtype), rng.uniform(1, 9, shape).astype("f4")
    scales = scales.astype("float8_e8m0fnu") if name == "scale" else scales
    spread = np.kron(scales.astype("f4").reshape(-(-160 // block[0]), -1), np.ones(block, "f4"))
    values = (codes.astype("f4") * spread[:160, :288]).T
    tensors = {"a.weight": codes, f"a.{name}": scales, "a.input_scale": np.float32(2)}
    assert_same_bits(packed(tensors, settings)["a.weight"].unpack(), values)
    result = packed(tensors, settings, "--format q8_0")
    assert sorted(result) == ["a.input_scale", "a.weight"]
    assert result["a.weight"].tobytes() == mm.pack(values, "q8_0").tobytes()


def test_scales_that_could_mean_two_things_are_refused(packed, capsys):
    with pytest.raises(SystemExit, match="1"):
        packed({"a.weight": ONES.astype("float8_e4m3fn"), "a.weight_scale_inv": ONES[:2, :2]})
    assert "weight_block_size" in capsys.readouterr().err


def test_what_is_left_is_copied_and_listed(packed, capsys):
    left = {
        "excluded by --exclude": {"skip": ONES},
        "not a matrix": {"[red]norm": ONES[0]},
        "more than two axes": {"kernel": np.ones((4, 4, 3))},
        "of type int32": {"table": ONES.astype("i4")},
        "float8": {
            "a.weight": ONES.astype("float8_e4m3fnuz"),
            "a.weight_scale": ONES,
            "b.up": np.ones((2, 4, 4), "float8_e4m3fn"),
            "b.up_scale": ONES,
            "c.weight": ONES.astype("float8_e5m2"),
            "d.weight_scale_inv": ONES,
            "exponents": ONES.astype("float8_e8m0fnu"),
        },
    }
    tensors = {name: x for group in left.values() for name, x in group.items()}
    others = {"w": ONES, "tiny": Member("F4", (2, 2), np.uint8([1, 2]))}
    result = packed(tensors | others, None, "--format int8 --exclude skip")
    sections = capsys.readouterr().out.split("Left unpacked, ")
    for reason, group in left.items():
        (section,) = (text for text in sections if text.startswith(reason))
        for name, tensor in group.items():
            assert f"  {name}\n" in section
            assert_same_bits(result[name], tensor)
    assert result.stored("tiny").memory.tolist() == [1, 2]


def test_a_format_for_each_pattern(packed, rng, capsys):
    tensors = quantized(rng, "gptq")[0] | dict.fromkeys(["embed", "head", "up", "x=y"], ONES)
    options = "--format *e*=q8_0 --format Q4_0 --format head=F16 --format x=y=bf16"
    formats = {name: w.format for name, w in packed(tensors, None, options).items() if w.ndim > 1}
    expected = {"embed": "q8_0", "head": "f16", "up": "q4_0", "x=y": "bf16", "a.weight": "q8_0"}
    assert formats == expected
    for options, message in [("embd=q8_0", "'embd' of --format matches no"), ("a=q9", "'q9'")]:
        with pytest.raises(SystemExit):
            packed(tensors, None, f"--format {options}")
        assert message in capsys.readouterr().err


def test_the_experts_of_a_gguf_are_converted(tmp_path, rng):
    experts = random(rng, (2, 3, 32), "f2")
    write_gguf(tmp_path / "w", {"ffn_up_exps.weight": (experts, None)})
    for format, options in ((None, []), ("q4_0", ["--format", "q4_0"])):
        main(["pack", str(tmp_path / "w"), str(tmp_path / "out"), *options])
        (w,) = mm.load(tmp_path / "out").values()
        assert w.tobytes() == mm.pack(experts.mT, format).tobytes()


FP8 = {"a.weight": np.full((24, 96), 2, "float8_e4m3fn"), "a.weight_scale": np.float32(0.25)}
FLOAT8_GROUP = {
    "targets": ["Linear"],
    "weights": {"type": "float", "num_bits": 8, "actorder": None},
}
TENSORS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": FLOAT8_GROUP},
    "sparsity_config": {},
    "transform_config": {},
}


def symmetric(stored):
    """GPTQ's code 10 with a scale of 1."""
    words, zeros = in_words(np.full((24, 96), 10), 4).T, in_words(np.full((3, 24), stored), 4)
    return {"a.qweight": words, "a.qzeros": zeros, "a.scales": np.ones((3, 24), "f2")}


@pytest.fixture(params=["matmill pack", "matmill.torch.load"])
def imported(request, packed, tmp_path, capsys):
    """Gives the (k, n) values of the layer `a`, or raises ValueError."""
    torch = pytest.importorskip("torch") if "torch" in request.param else None

    def by_command(tensors, settings):
        try:
            return packed(tensors, settings)["a.weight"].unpack()
        except SystemExit:
            raise ValueError(capsys.readouterr().err) from None

    def into_a_model(tensors, settings):
        mm.save(tmp_path / "model.safetensors", tensors)
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
        model = torch.nn.ModuleDict({"a": torch.nn.Linear(96, 24, bias="a.bias" in tensors)})
        return mm.torch.load(model, tmp_path)["a"].weight.detach().clone().numpy().T

    return into_a_model if torch else by_command


@pytest.mark.parametrize(
    ("tensors", "settings", "value"),
    [
        (FP8, None, 0.5),
        (FP8, {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}, 0.5),
        (FP8, TENSORS, 0.5),
        (symmetric(7), {"quant_method": "gptq", "sym": True, "rotation": None}, 2),
        (symmetric(8), {"quant_method": "gptq", "sym": True, "checkpoint_format": "gptq_v2"}, 2),
        (symmetric(8), {"quant_method": "gptq", "sym": False, "damp_percent": 0.1}, 1),
    ],
)
def test_settings_that_are_understood(imported, tensors, settings, value):
    assert (imported(tensors, settings) == value).all()


@pytest.mark.parametrize("name", ["GPTQConfig", "AwqConfig", "FineGrainedFP8Config"])
def test_the_settings_that_transformers_writes(imported, rng, name):
    kind = getattr(pytest.importorskip("transformers"), name)
    if "FP8" in name:
        settings, (tensors, values) = kind(), (FP8, np.full((96, 24), 0.5))
    elif "GPTQ" in name:
        settings, (tensors, values) = kind(4, sym=False), quantized(rng, "gptq")
    else:
        settings, (tensors, values) = kind(4), quantized(rng, "awq")
    np.testing.assert_array_equal(
        imported(tensors, json.loads(json.dumps(settings.to_dict()))), values
    )


@pytest.mark.parametrize(
    ("message", "tensors", "settings"),
    [
        (
            "'weight_scale_semantics'",
            FP8,
            {"quant_method": "fp8", "weight_scale_semantics": "inverse"},
        ),
        ("'new_flag'", FP8, {"new_flag": False}),
        ("'fmt' is 'e5m2'", FP8, {"quant_method": "fp8", "fmt": "e5m2"}),
        ("'quant_method' is 'gptq'", FP8, {"quant_method": "gptq"}),
        ("scheme 'quark'", FP8, {"quant_method": "quark"}),
        ("'transform_config'", FP8, TENSORS | {"transform_config": {"config_groups": {"u": 1}}}),
        ("'transform_config'", {"a.weight": ONES}, TENSORS | {"transform_config": {"u": 1}}),
        ("'sparsity_config.format'", FP8, TENSORS | {"sparsity_config": {"format": "sparse-24"}}),
        ("weights.shift'", FP8, TENSORS | {"config_groups": {"g": {"weights": {"shift": 1}}}}),
        ("'rotation'", symmetric(7), {"quant_method": "gptq", "rotation": "hadamard"}),
        ("'meta.rotation'", symmetric(7), {"meta": {"rotation": "random", "uri": ""}}),
        ("'pack_dtype'", symmetric(7), {"quant_method": "gptq", "pack_dtype": "int16"}),
        ("'sym' makes every zero point 8", symmetric(8), {"quant_method": "gptq", "sym": True}),
        ("'sym' makes", symmetric(7), {"sym": True, "checkpoint_format": "gptq_v2"}),
        ("no g_idx", symmetric(7), {"quant_method": "gptq", "desc_act": True}),
        ("weight, weight_scale", {"a.weight": ONES.astype("i1"), "a.weight_scale": 0.01}, None),
    ],
)
def test_any_other_setting_is_refused_by_name(imported, message, tensors, settings):
    with pytest.raises(ValueError, match=message):
        imported(tensors, settings)


def test_gptq_with_reordered_rows(imported, rng):
    tensors, _ = quantized(rng, "gptq")
    groups = tensors["a.g_idx"] = rng.permutation(tensors["a.g_idx"])
    codes, points = rng.integers(0, 16, (96, 24)), rng.integers(1, 16, (3, 24))
    tensors |= {"a.qweight": in_words(codes.T, 4).T, "a.qzeros": in_words(points - 1, 4)}
    values = (codes - points[groups]) * tensors["a.scales"][groups].astype("f8")
    settings = {"quant_method": "gptq", "desc_act": True}
    np.testing.assert_array_equal(imported(tensors, settings), values)


def integers(**weights):
    group = {"weights": {"type": "int", "num_bits": 4, "group_size": 32} | weights}
    return TENSORS | {"format": "pack-quantized", "config_groups": {"group_0": group}}


PACKED = {"a.weight_packed": in_words(np.full((24, 96), 11), 4), "a.weight_shape": [24, 96]}
PACKED["a.weight_scale"] = np.tile(np.float16([1, 2, 4]), (24, 1))


def test_compressed_tensors_with_reordered_rows(imported):
    groups = np.arange(96, dtype="i4") % 3
    values = imported(PACKED | {"a.weight_g_idx": groups}, integers(actorder="group"))
    assert (3 * 2**groups == values.T).all()


@pytest.mark.parametrize(
    ("message", "changes", "settings"),
    [
        ("no weight_zero_point", {}, integers(symmetric=False)),
        ("no g_idx", {}, integers(actorder="group")),
        ("do not hold 96 codes", {}, integers(num_bits=8)),
        ("num_bits' in config.json is 3", {}, integers(num_bits=3)),
        ("no weight_shape", {"a.weight_shape": [96, 24]}, integers()),
        ("weight_global_scale", {"a.weight_global_scale": 1.0}, integers()),
        ("zero points of int32", {"a.weight_zero_point": np.ones((24, 3), "i4")}, integers()),
    ],
)
def test_compressed_tensors_that_are_in_doubt(imported, message, changes, settings):
    with pytest.raises(ValueError, match=message):
        imported(PACKED | changes, settings)


def test_two_files_that_contradict_each_other_are_refused(imported, tmp_path):
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    with pytest.raises(
        ValueError, match=r"'gptq_v2' in quantize_config\.json, but 'gptq' elsewhere"
    ):
        imported(symmetric(7), {"checkpoint_format": "gptq"})


def test_codes_that_are_copied_keep_their_settings(packed, tmp_path):
    packed(symmetric(8) | {"b": ONES}, {"checkpoint_format": "gptq_v2"}, "--exclude a.*")
    (tmp_path / "config.json").unlink()
    main(["pack", str(tmp_path / "out"), str(tmp_path / "again")])
    assert (mm.load(tmp_path / "again")["a.weight"].unpack() == 2).all()


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "float8_e4m3fn"])
def test_codes_are_never_taken_for_weights(tmp_path, dtype):
    layer = pytest.importorskip("torch").nn.Linear(96, 24, bias=False)
    mm.save(tmp_path / "w", {"weight": ONES.astype(dtype), "factor": np.float32(0.01)})
    with pytest.raises(ValueError, match=r"'weight' is stored as .*, without scales"):
        mm.torch.load(layer, tmp_path / "w")
