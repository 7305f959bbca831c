"""Captures Q, K and V from pretrained SmolLM2 and ViT, on real text and a photograph.

`python tests/python/float8_capture.py FILE` saves them (34 MB). On a machine with no network, name
that file in IOATTN_FLOAT8_CAPTURE.
"""

import sys

import torch

from gpt2_capture import EXAMPLES


def layers_of(name, share, **inputs):
    """Each layer gives one `share`th of its heads, and the layers take these in turn."""
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    layers = []

    def recorded(module, *arguments, **options):
        parts = (x.transpose(1, 2).chunk(share, 2)[len(layers) % share] for x in arguments[:3])
        layers.append([x.bfloat16().contiguous() for x in parts])
        return sdpa_attention_forward(module, *arguments, **options)

    transformers.AttentionInterface.register("recorded", recorded)
    load = transformers.AutoModel.from_pretrained
    with torch.no_grad():
        load(name, attn_implementation="recorded", dtype=torch.float32)(**inputs)
    return layers


def capture():
    """{model: [[q, k, v] for each layer]}, with about 1030 tokens."""
    from matplotlib import cbook, image
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = (EXAMPLES / "ecclesiastes.txt").read_text()
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    photograph = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg")))
    pixels = photograph[None, :512, :512].permute(0, 3, 1, 2) / 127.5 - 1
    vit = "google/vit-base-patch16-224"
    return {
        "SmolLM2": layers_of(name, 3, input_ids=tokens),
        "ViT": layers_of(vit, 4, pixel_values=pixels, interpolate_pos_encoding=True),
    }


if __name__ == "__main__":
    torch.save(capture(), sys.argv[1])
