"""ioattn as an attention back end of vLLM, which `--attention-backend IOATTN` selects."""

import logging

__all__ = ["register"]

NAME = "IOATTN"
OLDEST_VLLM = (0, 36)


def register() -> None:
    """Makes the back end's name known to vLLM, and selects nothing. It may be called again.

    vLLM calls it in each of its processes, through the package's entry point.
    """
    # Imported only now, since `import ioattn` neither needs vLLM nor waits for it.
    import vllm

    # An error here would stop a vLLM that merely has ioattn installed beside it.
    if vllm.__version_tuple__[:2] < OLDEST_VLLM:
        logging.getLogger(__name__).warning(
            "The %s attention back end needs vLLM %d.%d or later, and this is %s",
            NAME,
            *OLDEST_VLLM,
            vllm.__version__,
        )
        return

    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, "ioattn.vllm._backend.IoattnBackend")
