"""Inside a CUDA graph, autocast's casts of all trained weights become a few launches at the start.

Their gradients stay in 16 bits until they are copied out of the graph, which is then the cast back.
"""

import torch

from lightning_fastpath import kernels
from lightning_fastpath.kernels.convert import Converter
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site


class BatchedCasts(Rewrite):
    name = "batched_casts"

    def prepare(self, site: Site) -> Edit | None:
        # A weight that is cast twice has its two gradients added in fp32, which one copy could not do.
        trained = [parameter for parameter, casts in site.only_cast if parameter.requires_grad and casts == 1]
        if not site.graph or not trained:
            return None
        targets = [
            torch.empty_like(parameter, dtype=site.ambient.autocast, device="meta", memory_format=layout)
            for parameter, layout in zip(trained, site.layouts(trained), strict=True)
        ]
        convert = Converter(trained, targets, use_kernel=kernels.on_gpu(site.ambient.device_type))
        return Edit(counts={self.name: len(trained)}, weights=lambda: zip(trained, convert(), strict=True))
