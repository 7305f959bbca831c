"""Each embeds a token from the `stem` tokens around it along each axis, which is an odd number."""

from torch import Tensor, nn

from ioattn.paper.tasks.corpus import BYTE_VALUES

GREY_UNIT = 64  # Greys then vary by about 1.


class ByteEmbedding(nn.Module):
    def __init__(self, width: int, stem: int) -> None:
        super().__init__()
        self.table = nn.Embedding(BYTE_VALUES, width)
        self.mix = nn.Conv1d(width, width, stem, padding="same") if stem > 1 else nn.Identity()

    def forward(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.mix(self.table(tokens.int()).mT).mT
        return embedded.contiguous()


class GreyEmbedding(nn.Module):
    def __init__(self, width: int, stem: int, side: int) -> None:
        super().__init__()
        self.side, self.mix = side, nn.Conv2d(1, width, stem, padding="same")

    def forward(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.mix(tokens.view(-1, 1, self.side, self.side) / GREY_UNIT)
        return embedded.flatten(2).mT.contiguous()
