"""Libraries on top of PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from cases.torch_support import begin


def generate():
    from transformers import LlamaConfig, LlamaForCausalLM

    begin()
    config = LlamaConfig(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
    )
    model = LlamaForCausalLM(config).cuda().bfloat16().eval()
    prompt = torch.randint(3, 512, (2, 8)).cuda()
    common = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": 12, "max_new_tokens": 12}
    common |= {"return_dict_in_generate": True, "output_logits": True}
    ways = {"greedy": {}, "sampled": {"do_sample": True, "top_k": 20}, "beams": {"num_beams": 3}}
    for label, options in ways.items():
        output = model.generate(prompt, **common, **options)
        assert output.sequences.shape == (2, 20)
        yield label, [output.sequences, output.logits]


def lightning():
    import lightning as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 4))

        def training_step(self, batch, _):
            assert batch[0].is_cuda
            return F.cross_entropy(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    begin()
    model, data = Classifier(), TensorDataset(torch.randn(256, 32), torch.randint(4, (256,)))
    before = model.layers[0].weight.detach().clone()
    trainer = pl.Trainer(
        accelerator="cuda",
        devices=1,
        max_epochs=2,
        precision="16-mixed",
        deterministic=True,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        plugins=[LightningEnvironment()],  # Or else it starts MPI wherever mpi4py is installed.
    )
    trainer.fit(model, DataLoader(data, batch_size=32, pin_memory=True))
    assert not torch.equal(model.layers[0].weight.cpu(), before), "the model did not change"
    yield "parameters", list(model.parameters())
