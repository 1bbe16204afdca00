"""A router of your own for Mixture-of-Recursions, swept against the built-in one over three seeds.

python -m lmtrain.run --config-dir examples/router -m experiment=router model.router=null,my_router.TwoLayers seed=0,1,2
"""

from torch import Tensor, nn

from lmtrain.text.config import RecursiveConfig
from lmtrain.text.networks.routers import ExpertChoice


class TwoLayers(ExpertChoice):
    """Expert choice, in which a small network scores each token, where the built-in router has one linear layer."""

    def __init__(self, config: RecursiveConfig) -> None:
        super().__init__(config)
        self.scorers = nn.ModuleList(
            nn.Sequential(nn.RMSNorm(config.width), nn.Linear(config.width, 16), nn.SiLU(), nn.Linear(16, 1))
            for _ in range(config.recursions)
        )

    def score(self, states_CD: Tensor, recursion: int) -> Tensor:
        return self.scorers[recursion](states_CD)[:, 0].float()
