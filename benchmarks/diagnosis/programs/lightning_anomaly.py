"""Lightning's anomaly detection was left on after debugging.

The twin turns it off. After Lightning-AI/pytorch-lightning#12344.
"""

import lightning
import torch
import torch.nn.functional as F
from torch import nn

import common

ROWS, WIDE, NARROW = common.ROWS // 2, common.WIDTH // 2, common.WIDTH // 4


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential()
        for _ in range(12):
            self.net.extend([common.linear(WIDE, NARROW), nn.ReLU(), common.linear(NARROW, WIDE)])
        self.net.append(common.linear(WIDE, common.CLASSES))

    def training_step(self, batch, index):
        x, labels = batch
        return F.cross_entropy(self.net(x), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3, fused=True)


model = Classifier()
data = common.batches(ROWS, WIDE)
loader = torch.utils.data.DataLoader(data, batch_size=None)
common.warm_up(model.net, data[0][0])
options = common.lightning_options()
trainer = lightning.Trainer(detect_anomaly=not common.FIXED, **options)  # cause: anomaly-mode

trainer.fit(model, loader)
