"""The everyday models that users write out themselves, in the manner of each field's tutorials."""

import copy
import itertools

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.base import Batch


class DinoHead(nn.Module):
    def __init__(self, width: int, hidden: int, bottleneck: int, prototypes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, bottleneck)
        )
        self.last_layer = nn.utils.weight_norm(nn.Linear(bottleneck, prototypes, bias=False))
        self.last_layer.weight_g.requires_grad_(False).fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        return self.last_layer(F.normalize(self.layers(x), dim=-1))


class Dino(L.LightningModule):
    """Each crop is a call of its own, and the teacher's weights are new tensors in each step."""

    def __init__(self, backbone: nn.Module, hidden: int, bottleneck: int, prototypes: int) -> None:
        super().__init__()
        self.student_backbone, self.teacher_backbone = backbone, copy.deepcopy(backbone).requires_grad_(False)
        self.student_head = DinoHead(backbone.num_features, hidden, bottleneck, prototypes)
        self.teacher_head = DinoHead(backbone.num_features, hidden, bottleneck, prototypes).requires_grad_(False)
        self.teacher_head.load_state_dict(self.student_head.state_dict())  # deepcopy fails on weight_norm
        self.register_buffer("center", torch.zeros(prototypes))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        _update_momentum(self.student_backbone, self.teacher_backbone)
        _update_momentum(self.student_head, self.teacher_head)
        teacher = torch.stack([self.teacher_head(self.teacher_backbone(view)) for view in batch["views"][:2]])
        student = torch.stack([self.student_head(self.student_backbone(view)) for view in batch["views"]])
        targets, guesses = F.softmax((teacher - self.center) / 0.04, -1), F.log_softmax(student / 0.1, -1)
        pairs = -torch.einsum("tbd,sbd->ts", targets, guesses).float()
        pairs.fill_diagonal_(0)  # no view is compared with itself
        loss = pairs.sum() / ((pairs.numel() - len(teacher)) * teacher.shape[1])
        self.center.data = 0.9 * self.center + 0.1 * teacher.mean((0, 1))
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def _update_momentum(student: nn.Module, teacher: nn.Module, momentum: float = 0.996) -> None:
    for new, average in zip(student.parameters(), teacher.parameters(), strict=True):
        average.data = average.data * momentum + new.data * (1 - momentum)


class Generator(nn.Module):
    NOISE = 100

    def __init__(self, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise([self.NOISE, 8 * width, 4 * width, 2 * width, width]):
            stride, padding = (2, 1) if layers else (1, 0)
            layers += [nn.ConvTranspose2d(before, after, 4, stride, padding, bias=False), nn.BatchNorm2d(after)]
            layers.append(nn.ReLU(inplace=True))
        self.layers = nn.Sequential(*layers, nn.ConvTranspose2d(width, 3, 4, 2, 1, bias=False), nn.Tanh())

    def forward(self, noise: Tensor) -> Tensor:
        return self.layers(noise)


class Discriminator(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise([3, width, 2 * width, 4 * width, 8 * width]):
            layers += [nn.utils.spectral_norm(nn.Conv2d(before, after, 4, 2, 1, bias=False)), nn.LeakyReLU(0.2, True)]
        self.layers = nn.Sequential(*layers, nn.utils.spectral_norm(nn.Conv2d(8 * width, 1, 4, bias=False)))

    def forward(self, image: Tensor) -> Tensor:
        return self.layers(image).flatten()


class Dcgan(L.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.generator, self.discriminator = Generator(width), Discriminator(width)
        self.automatic_optimization = False

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        for_generator, for_discriminator = self.optimizers()
        real = batch["image"]
        fake = self.generator(torch.randn(len(real), Generator.NOISE, 1, 1, device=self.device))

        discriminator_loss = self._judged_as(real, 1.0) + self._judged_as(fake.detach(), 0.0)
        for_discriminator.zero_grad()
        self.manual_backward(discriminator_loss)
        for_discriminator.step()

        generator_loss = self._judged_as(fake, 1.0)
        for_generator.zero_grad()
        self.manual_backward(generator_loss)
        for_generator.step()

        self.log_dict({"discriminator_loss": discriminator_loss, "generator_loss": generator_loss})
        return (discriminator_loss + generator_loss).detach()

    def _judged_as(self, images: Tensor, label: float) -> Tensor:
        logits = self.discriminator(images)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        nets = self.generator, self.discriminator
        return [torch.optim.AdamW(net.parameters(), lr=2e-4, betas=(0.5, 0.999)) for net in nets]


class AttentionReadout(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 4, dropout=0.1, batch_first=True)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1)

    def forward(self, future: Tensor, past: Tensor) -> Tensor:
        attended, _ = self.attention(future, past, past, need_weights=False)
        return self.head(self.norm(future + attended)).squeeze(-1)


class Forecaster(nn.Module):
    """One LSTM reads the past, and hands its state to another that reads what is known of the future."""

    FEATURES = 16

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.readout = nn.Linear(self.FEATURES, width), AttentionReadout(width)
        self.encoder, self.decoder = nn.LSTM(width, width, batch_first=True), nn.LSTM(width, width, batch_first=True)

    def forward(self, past: Tensor, future: Tensor) -> Tensor:
        encoded, state = self.encoder(self.embed(past))
        decoded, _ = self.decoder(self.embed(future), state)
        return self.readout(decoded, encoded)


class GraphClassifier(nn.Module):
    FEATURES, CLASSES = 32, 10

    def __init__(self, width: int, layers: int) -> None:
        from torch_geometric.nn import GIN, SumAggregation

        super().__init__()
        self.gin = GIN(self.FEATURES, width, layers, norm="batch_norm")
        self.pool, self.head = SumAggregation(), nn.Linear(width, self.CLASSES)

    def forward(self, graphs: Batch) -> Tensor:
        nodes = self.gin(graphs.x, graphs.edge_index)
        return self.head(self.pool(nodes, graphs.batch, dim_size=graphs.num_graphs))
