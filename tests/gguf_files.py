"""GGUF files, as the gguf package writes them."""

import gguf
import numpy

TYPES = gguf.GGMLQuantizationType
# Where a block has its float16 factors, and a size of them that gives values of about 0.05.
FACTORS = {
    "Q8_0": ([0], 7e-4), "Q4_0": ([0], 1e-2), "Q5_0": ([0], 5e-3),
    "Q4_K": ([0, 2], 2e-4), "Q5_K": ([0, 2], 1e-4), "Q6_K": ([208], 4e-5),
}  # fmt: skip


def random_blocks(kind, *shape, seed=0):
    """The bytes of a tensor, with every bit in use."""
    generator, (length, nbytes) = numpy.random.default_rng(seed), gguf.GGML_QUANT_SIZES[TYPES[kind]]
    blocks = generator.integers(256, size=(numpy.prod(shape) // length, nbytes), dtype=numpy.uint8)
    places, size = FACTORS[kind]
    for place in places:
        factors = generator.normal(0, size, (len(blocks), 1)).astype(numpy.float16)
        blocks[:, place : place + 2] = factors.view(numpy.uint8)
    return blocks.reshape(*shape[:-1], -1), TYPES[kind]


def write_gguf(path, tensors, architecture="llama", fields=(), **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for name, value in dict(fields).items():
        add = writer.add_float32 if isinstance(value, float) else writer.add_uint32
        add(f"{architecture}.{name}", value)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
