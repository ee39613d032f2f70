"""A Lightning module scores every training batch with scikit-learn, on the CPU.

The twin scores the last batch of an epoch only. After Lightning-AI/pytorch-lightning#1296.
"""

import lightning
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

import common

FINDINGS = 8


class Screening(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = common.mlp(outputs=FINDINGS)

    def training_step(self, batch, index):
        x, truth = batch
        logits = self.net(x).float()
        if self.trainer.is_last_batch or not common.FIXED:
            auc = roc_auc_score(truth.cpu().numpy(), logits.numpy(force=True))  # cause: logging
            self.log("auc", auc)
        return F.binary_cross_entropy_with_logits(logits, truth)

    def configure_optimizers(self):
        return common.adamw(self)


model = Screening()
data = [(x, common.randint(2, len(x), FINDINGS).float()) for x, _ in common.batches()]
loader = torch.utils.data.DataLoader(data, batch_size=None)
common.warm_up(model.net, data[0][0])
trainer = lightning.Trainer(**common.lightning_options())

trainer.fit(model, loader)
