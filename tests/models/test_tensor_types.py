"""Types that the core has no format for keep their values, wherever one of its formats can."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from outrider import Engine, Model, OutriderError
from outrider.convert.job import write_gguf
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf import file as gguf_file
from tests import tiny
from tests.models.test_gguf import rewritten
from tests.runners.test_cpu import TOKENS, TOLERANCE, error, load, read

TYPES = gguf.GGMLQuantizationType
NAME, ROWS, INPUTS = "blk.0.ffn_down.weight", 64, 512


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tiny.save(tiny.random_llama(intermediate_size=INPUTS), tmp_path_factory.mktemp("wide"))
    write_gguf(Model(folder), folder / "m.gguf")
    return folder / "m.gguf"


def retyped(path, numbers):
    """Give tensors the numbers of types that the gguf package cannot write, and their shapes."""
    data = bytearray(path.read_bytes())
    for name, (number, inputs) in numbers.items():
        entry = data.index(name.encode()) + len(name)
        dimensions = data[entry]
        data[entry + 4 : entry + 12] = inputs.to_bytes(8, "little")
        data[entry + 4 + 8 * dimensions] = number
    path.write_bytes(data)
    return path


def with_blocks(file, path, number, blocks, **further):
    tensors = {NAME: (blocks.reshape(ROWS, -1).view(np.int8), TYPES.I8)}
    tensors |= {name: (values, TYPES.F32) for name, values in further.items()}
    return retyped(rewritten(file, path, (), lambda t: t | tensors), {NAME: (number, INPUTS)})


def random_blocks(name):
    """Return a type's number, a matrix of its blocks, and their values."""
    random = np.random.default_rng(0)
    if name in ("Q1_0", "Q2_0"):
        number, bits, levels = (41, 1, [-1, 1]) if name == "Q1_0" else (42, 2, [-1, 0, 1, 2])
        codes = random.integers(0, 2**bits, (ROWS * INPUTS * bits // 128, 128 // bits))
        scales = random.normal(0, 0.1, (len(codes), 1)).astype(np.float16)
        packed = codes.reshape(len(codes), 16, -1) @ (1 << np.arange(0, 8, bits))
        blocks = np.hstack([scales.view(np.uint8), packed.astype(np.uint8)])
        return number, blocks, scales * np.array(levels, np.float32)[codes]
    if name == "F8_E4M3":
        values = random.normal(0, 0.1, (ROWS, INPUTS)).astype(ml_dtypes.float8_e4m3fn)
        return 43, values.view(np.uint8), values.astype(np.float32)
    count, size = gguf.GGML_QUANT_SIZES[TYPES[name]]
    blocks = random.integers(0, 256, (3 * ROWS * INPUTS // count * 10, size), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, TYPES[name])
        largest = np.abs(values).max(axis=1)
    usual = np.flatnonzero((largest > 0.5) & (largest < 500))[: ROWS * INPUTS // count]
    return int(TYPES[name]), blocks[usual], values[usual]


def values_of(path, weights=None):
    runner = load(path, weights)
    (place,) = runner.weights.placements["0.down"]
    rows = [runner.weights.matrix("0.down").row(n) for n in range(ROWS)]
    return place.format.name, np.array(rows)


@pytest.mark.parametrize(
    ("name", "weights", "format"),
    [
        *[(name, None, "q2k") for name in ("TQ1_0", "TQ2_0")],
        *[(name, None, "q4") for name in ("Q1_0", "Q2_0")],
        *[(name, None, "q5k") for name in ("IQ1_S", "IQ3_S")],
        *[(name, None, "q6k") for name in ("IQ1_M", "IQ3_XXS")],
        *[(name, None, "bf16") for name in ("F8_E4M3", "NVFP4")],
        *[(name, "q4", "q4") for name in ("TQ1_0", "TQ2_0")],
        *[(name, "q8", "q8") for name in ("TQ2_0", "Q1_0", "Q4_0", "Q5_0", "IQ4_NL")],
    ],
)
def test_a_widening_that_can_be_exact_is(file, tmp_path, name, weights, format):
    number, blocks, expected = random_blocks(name)
    path = with_blocks(file, tmp_path / "m.gguf", number, blocks)
    stored_as, values = values_of(path, weights)
    assert stored_as == format
    np.testing.assert_array_equal(values, expected.reshape(ROWS, INPUTS))


def test_convert_widens_exactly_too(file, tmp_path):
    number, blocks, expected = random_blocks("TQ1_0")
    path = with_blocks(file, tmp_path / "m.gguf", number, blocks)
    write_gguf(Model(path, weights="q4"), again := tmp_path / "again.gguf")
    tensor = next(each for each in gguf.GGUFReader(again).tensors if each.name == NAME)
    np.testing.assert_array_equal(
        gguf.dequantize(tensor.data, TYPES.Q4_0).ravel(), expected.ravel()
    )


def test_a_type_that_no_format_holds_takes_the_smallest_that_is_near(file, tmp_path, caplog):
    number, blocks, expected = random_blocks("IQ2_XS")
    _, found = values_of(with_blocks(file, tmp_path / "m.gguf", number, blocks))
    assert (found.ravel() - expected.ravel()).std() < 0.15 * expected.std()
    assert "IQ2_XS, which are converted to q4" in caplog.text


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_fp8_takes_the_scale_of_its_matrix_or_expert(tmp_path, family):
    model, changed = tiny.rounded(tiny.RANDOM_MODELS[family]()), {}
    for name, weight in model.named_parameters():
        if "down_proj" in name:  # values that FP8 holds at any of the scales below
            weight.data = (weight.data * 16).round().clip(-8, 8) / 16
    write_gguf(Model(tiny.save(model, tmp_path), weights="bf16"), tmp_path / "a.gguf")

    def to_fp8(found):
        for name in [name for name in found if "ffn_down" in name]:
            values = gguf.dequantize(*found[name])
            scales = 2.0 ** -np.arange(2, 2 + values.size // (64 * 96), dtype=np.float32)
            scaled = (values.T / scales).T.astype(ml_dtypes.float8_e4m3fn)
            found[name], changed[name] = (scaled.view(np.int8), TYPES.I8), (43, 96)
            found[name.replace("weight", "scale")] = scales, TYPES.F32
            found[name.replace("weight", "input_scale")] = scales, TYPES.F32
        return found

    path = retyped(rewritten(tmp_path / "a.gguf", tmp_path / "b.gguf", (), to_fp8), changed)
    assert error(read(load(path, "bf16"), TOKENS), model) < TOLERANCE
    assert error(read(load(path, None), TOKENS), model) < 0.04


def test_a_scale_that_is_no_number_or_has_another_shape_is_refused(file, tmp_path):
    number, blocks, _ = random_blocks("TQ2_0")
    scales = {"blk.0.ffn_down.scale": np.ones(ROWS, np.float32)}
    with pytest.raises(OutriderError, match="only one scale for each matrix"):
        Engine(with_blocks(file, tmp_path / "a.gguf", number, blocks, **scales))
    blocks[5, -2:] = 0xFF
    with pytest.raises(OutriderError, match=f"{NAME} holds NaN"):
        Engine(with_blocks(file, tmp_path / "b.gguf", number, blocks))


def test_a_type_that_cannot_be_read_is_refused_before_the_download(hub, folder, file):
    with_blocks(file, folder / "m.gguf", int(TYPES.I8), np.zeros((ROWS, INPUTS), np.uint8))
    with pytest.raises(OutriderError, match="tensor type 24"):
        Engine("us/tiny:m.gguf")
    assert not hub.downloads


def test_what_an_earlier_reader_cached_is_not_used(file, tmp_path, monkeypatch):
    """That reader rounded ternary weights, and misread some tokenizers."""
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    number, blocks, expected = random_blocks("TQ1_0")
    path = with_blocks(file, tmp_path / "m.gguf", number, blocks)
    with monkeypatch.context() as earlier:
        earlier.setattr(gguf_file, "_TOKENIZER_VERSION", 2)
        earlier.setattr(gguf_file, "wider_formats", lambda kind: ())
        earlier.setattr(gguf_file.GgufFile, "WEIGHTS_VERSION", None)
        assert not np.array_equal(values_of(path, "q4")[1].ravel(), expected.ravel())
        (Checkpoint.find(Model(path), True).folder / "tokenizer.json").write_text("misread")
    np.testing.assert_array_equal(values_of(path, "q4")[1].ravel(), expected.ravel())
    assert Engine(path).encode("Hi") == Engine(file).encode("Hi")
