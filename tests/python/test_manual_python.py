"""The manual's Python runs as a reader would paste it: a page's blocks in order, sharing names."""

import os

import pytest
import torch

import ioattn
from manual import PAGES, blocks

ONLY_ON_A_GPU = 'if device == "cuda":'


def pasted(page):
    """The others are files, which test_manual_shell.py runs, or JAX's, which tests/jax runs."""
    loose = [block for block in blocks(page, "python") if not block.file_name]
    return [block for block in loose if not block.code.startswith("import jax\n")]


def cases():
    for page in filter(pasted, PAGES):
        yield pytest.param(page, False, id=f"{page.name}-cpu")
        lines = [f"-with-line-{b.line}" for b in pasted(page) if b.code.startswith(ONLY_ON_A_GPU)]
        name = f"{page.name}-cuda{''.join(lines)}"
        yield pytest.param(page, True, id=name, marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def restore_the_process():
    yield
    ioattn.forbid_compiles(False)
    if torch.nn.attention.current_flash_attention_impl():
        torch.nn.attention.restore_flash_attention_impl()


@pytest.mark.parametrize(("page", "on_a_gpu"), list(cases()))
def test_page(page, on_a_gpu, tmp_path, monkeypatch):
    if os.environ.get("IOATTN_GPT2_CAPTURE") and "from_pretrained" in page.read_text():
        pytest.skip("IOATTN_GPT2_CAPTURE stands in for the model")
    if not on_a_gpu:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in pasted(page):
        # Blank lines go before it, so that a traceback names the page's own line.
        exec(compile("\n" * (block.line - 1) + block.code, page, "exec"), names)
        if isinstance(out := names.get("out"), torch.Tensor):
            assert out.is_cuda == on_a_gpu, f"line {block.line}"
            assert out.isfinite().all(), f"line {block.line}"
