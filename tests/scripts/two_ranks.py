import torch
import torch.distributed as dist
from planted import BATCH, Model, Rows
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
model = DistributedDataParallel(Model())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
rows = Rows(60, delay_s=0.015 * dist.get_rank())
for batch in DataLoader(rows, BATCH, sampler=DistributedSampler(rows)):
    optimizer.zero_grad()
    model(**batch)["loss"].backward()
    optimizer.step()
dist.destroy_process_group()
