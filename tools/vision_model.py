"""Writes a tiny random Qwen2-VL with its processor, and draws images for it."""

import base64
import random
import subprocess
import sys
from pathlib import Path

from tools import ROOT
from tools.cpu_server import add_tokenizer

_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
IMAGE_MARK = "<|vision_start|><|image_pad|><|vision_end|>"
"""Stands for an image in a prompt."""
VISION_ARGUMENTS = ("--mm-attention-backend=sdpa",)
"""The default on Hopper needs FlashAttention 3."""
# Heads are as wide as the real model's, so the same kernels run.
_TEXT = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}
_VISION = {
    "depth": 2,
    "embed_dim": 160,
    "num_heads": 2,
    "hidden_size": _TEXT["hidden_size"],
    "in_chans": 3,  # SGLang reads this older name, which transformers does not write.
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}" + IMAGE_MARK + "{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
_SIDE = 112


def vision_checkpoint(parent: Path, seed: int = 0, python: str | Path = sys.executable) -> Path:
    """Written by a child, which needs transformers 5 and no GPU."""
    folder = parent / f"tiny-vision-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    command = [python, "-m", "tools.vision_model", add_tokenizer(folder), str(seed)]
    subprocess.run(command, cwd=ROOT, check=True)
    return folder


def noise_image(first_byte: int = 0) -> str:
    """As a data URL. Images of different first bytes look alike, and are cached apart."""
    pixels = bytes([first_byte]) + random.Random(0).randbytes(3 * _SIDE * _SIDE - 1)
    image = f"P6 {_SIDE} {_SIDE} 255\n".encode() + pixels
    return f"data:image/x-portable-pixmap;base64,{base64.b64encode(image).decode()}"


def _write_checkpoint(folder: Path, seed: int) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(_TOKENS.values()), special_tokens=True)
    tokenizer.chat_template = _CHAT_TEMPLATE
    transformers.Qwen2VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=_CHAT_TEMPLATE,
    ).save_pretrained(folder)
    config = transformers.Qwen2VLConfig(
        text_config=_TEXT | {"vocab_size": len(tokenizer)},
        vision_config=_VISION,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in _TOKENS.items()},
    )
    torch.manual_seed(seed)
    model = transformers.Qwen2VLForConditionalGeneration(config)
    for weight in model.parameters():
        if weight.dim() > 1:  # With the library's small weights, an image hardly moves the logits.
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    model.bfloat16().save_pretrained(folder)


if __name__ == "__main__":
    _write_checkpoint(Path(sys.argv[1]), int(sys.argv[2]))
