"""A user's small script, and ways to plant one fault in it. `# here` marks the line that the report must name."""

import textwrap
from pathlib import Path
from string import Template
from typing import NamedTuple

_SCRIPT = Template("""\
$top
import random

import lightning as L
import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(8, 8), nn.Linear(8, 4)
        $init

    def forward(self, x, gain=1.0):
        h = self.hidden(x).relu() * gain
        $forward
        return self.head(h.mean(1))


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
        $model

    def training_step(self, batch, batch_idx):
        x, y = batch
        $logits
        loss = F.cross_entropy(logits, y)
        $step
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        $validation

    $hook

    $optimizer


$collate


L.seed_everything(0)
samples = [(torch.randn(32, 8), index % 4) for index in range(400)]
loader = DataLoader(samples, 4, collate_fn=collate)
model = Model()
$trainer
trainer.fit(model, loader, DataLoader(samples[:10], 4))
$end
""")

_CLEAN = {
    "logits": "logits = self.net(x)",
    "validation": 'self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))',
    "optimizer": "def configure_optimizers(self):\n    return torch.optim.SGD(self.parameters(), 0.01)",
    "collate": "collate = None",
    "trainer": "trainer = L.Trainer(max_epochs=1000, min_epochs=500, log_every_n_steps=1, enable_progress_bar=False)",
}


def write(path="train.py", **parts):
    """Write the script, and return the number of the marked line."""
    values = {}
    for line in _SCRIPT.template.splitlines():
        indent, is_slot, name = line.partition("$")
        if is_slot:
            values[name] = textwrap.indent(parts.pop(name, _CLEAN.get(name, "")), indent).lstrip()
    assert not parts
    text = _SCRIPT.substitute(values)
    Path(path).write_text(text)
    return next((number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# here")), None)


class Fault(NamedTuple):
    kind: str
    says: str
    planted: dict
    mended: dict
    options: tuple = ()
    cure: str = ""


def _collate(length):
    return {
        "collate": f"def collate(rows):  # here\n    length = {length}\n"
        "    return torch.stack([x[:length] for x, _ in rows]), torch.tensor([y for _, y in rows])"
    }


def _schedule(cycle_momentum):
    return {
        "optimizer": "def configure_optimizers(self):  # here\n"
        "    adam = torch.optim.AdamW(self.parameters(), foreach=False)\n"
        f"    cycle = torch.optim.lr_scheduler.OneCycleLR(adam, 0.01, 100, cycle_momentum={cycle_momentum})\n"
        '    return [adam], [{"scheduler": cycle, "interval": "step"}]'
    }


def _accuracy(average):
    return {
        "model": f'self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4, average="{average}")',
        "step": "self.accuracy.update(logits, y)  # here",
    }


def _counting(deterministic):
    return {
        "model": 'self.f1 = torchmetrics.F1Score("multiclass", num_classes=4, average="macro", validate_args=False)',
        "step": "self.f1.update(logits, y)  # here",
        "trainer": f"trainer = L.Trainer(deterministic={deterministic}, enable_progress_bar=False)",
    }


def _tokens(multiple):
    return {
        "collate": "def collate(rows):  # here\n"
        f"    length = -(-random.randint(1, 32) // {multiple}) * {multiple}\n"
        '    inputs = {"input_ids": torch.stack([x[:length] for x, _ in rows])}\n'
        "    return inputs, torch.tensor([y for _, y in rows])",
        "logits": 'logits = self.net(x["input_ids"])',
    }


def _recurrent(body):
    lengths = "lengths = torch.randint(1, 33, (4,))"
    return {"model": "self.rnn = nn.GRU(8, 4, batch_first=True)", "logits": f"{lengths}\n{body}"}


def _on_two_cards(step):
    return {"step": step, "trainer": "trainer = L.Trainer(devices=2, enable_progress_bar=False)"}


def _in_bfloat16(forward):
    return {"forward": forward, "trainer": 'trainer = L.Trainer(precision="bf16-mixed", enable_progress_bar=False)'}


def _decoding(body):
    loop = "tokens = batch[0][:, :1]\nfor position in range(1, 12):\n    new = self.net.hidden(tokens)[:, -1:]  # here"
    return {"validation": f"{loop}\n    {body}"}


_LAZY_COLLECTIVES = 'import os; os.environ["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "true"'

FAULTS = {
    "ragged batches": Fault(
        "recompilation",
        "`batch[0]` came in",
        _collate("random.randint(1, 32)"),
        _collate("random.choice([8, 16, 24, 32])"),
    ),
    "a growing slice": Fault(
        "recompilation",
        "new shapes",
        {"logits": "x = x[:, : batch_idx + 1]  # here\nlogits = self.net(x)"},
        {"logits": "x = x * (torch.arange(32, device=x.device) <= batch_idx)[:, None]\nlogits = self.net(x)"},
    ),
    "a changing exponent": Fault(
        "recompilation",
        "`pow`",
        {"step": "loss = loss ** (1 + batch_idx / 100)  # here"},
        {"step": "loss = loss ** torch.tensor(1 + batch_idx / 100, device=self.device) * (1 + batch_idx)"},
    ),
    "cycled momentum": Fault(
        "recompilation", "optimizer", _schedule(True), _schedule(False), cure="cycle_momentum=False"
    ),
    "a loop of changing length": Fault(
        "recompilation",
        "lazy mode",
        {"step": "for _ in range(1 + batch_idx % 6):\n    loss = loss.sqrt()  # here"},
        {"step": "for _ in range(6):\n    loss = loss.sqrt()"},
        ("--lazy",),
    ),
    "decoding that grows": Fault(
        "recompilation",
        "[4, 5, 8], [4, 6, 8]",
        _decoding("tokens = torch.cat([tokens, new], 1)"),
        _decoding("tokens = new\n    if position % 8 == 0 and new.isnan().all():\n        break"),
    ),
    "a boolean mask": Fault(
        "dynamic_shape",
        "boolean mask",
        {"step": "loss = loss + logits[logits > 0].sum()  # here"},
        {"step": "loss = loss + torch.where(logits > 0, logits, 0).sum()"},
    ),
    "nonzero": Fault(
        "dynamic_shape",
        "`nonzero`",
        {"forward": "h = h / len(h.nonzero())  # here"},
        {"forward": "h = h / h.count_nonzero()"},
    ),
    "unique": Fault(
        "dynamic_shape",
        "`unique`",
        {"step": "loss = loss / y.unique().numel()  # here"},
        {"step": "loss = loss / F.one_hot(y, 4).amax(0).sum()"},
    ),
    "a metric that counts classes": Fault("dynamic_shape", "in torchmetrics.", _accuracy("macro"), _accuracy("micro")),
    "item": Fault(
        "host_sync",
        "`item`",
        {"step": 'self.log("twice", 2 * loss.item())  # here'},
        {"step": 'self.log("twice", 2 * loss)\nif batch_idx % 10 == 0:\n    print(loss.item())'},
    ),
    "a branch on a value": Fault(
        "host_sync",
        "condition",
        {"step": "if loss > 100:  # here\n    loss = loss / 2"},
        {"step": "loss = torch.where(loss > 100, loss / 2, loss)"},
    ),
    "printing": Fault("host_sync", "Printing", {"step": "print(logits)  # here"}, {"step": "print(logits.shape)"}),
    "a download in a hook": Fault(
        "host_sync",
        "`tolist`",
        {"hook": "def on_train_batch_end(self, outputs, batch, batch_idx):\n    self.seen = batch[1].tolist()  # here"},
        {"hook": "def on_train_epoch_end(self):\n    self.seen = self.net.head.bias.tolist()"},
    ),
    "a read in validation": Fault(
        "host_sync",
        "`float()`",
        {"validation": 'self.log("val", float(self.net(batch[0]).sum()))  # here'},
        {"validation": "self.outputs = self.net(batch[0]).cpu()"},
    ),
    "synchronize": Fault(
        "host_sync",
        "`synchronize`",
        {"step": "torch.hpu.synchronize()  # here"},
        {"end": "torch.hpu.synchronize()"},
    ),
    "a tensor left on the CPU": Fault(
        "cpu_tensor",
        "shape [8]",
        {"init": "self.scale = torch.ones(8)", "forward": "h = h * self.scale  # here"},
        {"init": 'self.register_buffer("scale", torch.ones(8))', "forward": "h = h * self.scale"},
    ),
    "layers in a plain list": Fault(
        "cpu_tensor",
        "shape [8, 8]",
        {"init": "self.more = [nn.Linear(8, 8)]", "forward": "h = self.more[0](h)  # here"},
        {"init": "self.more = nn.ModuleList([nn.Linear(8, 8)])", "forward": "h = self.more[0](h)"},
    ),
    "cuda()": Fault(
        "cuda",
        "`.cuda()`",
        {"forward": "h = h + torch.ones(8).cuda()  # here"},
        {"forward": "h = h + torch.ones(8).to(h.device)"},
    ),
    "a cuda device": Fault(
        "cuda",
        '"cuda"',
        {"forward": 'h = h + torch.randn(8, device="cuda:0")  # here'},
        {"forward": "h = h + torch.randn(8, device=h.device)"},
    ),
    "a GPU trainer": Fault(
        "cuda",
        "'gpu'",
        {"trainer": 'trainer = L.Trainer(accelerator="gpu", devices=8)  # here'},
        {"trainer": 'trainer = L.Trainer(accelerator="hpu", devices=8, strategy="ddp", precision="bf16-mixed")'},
    ),
    "float64 from NumPy": Fault(
        "float64",
        "float64",
        {"step": "weights = torch.from_numpy(np.ones(4)).to(self.device)  # here\nloss = (loss * weights).sum()"},
        {"step": "weights = torch.from_numpy(np.ones(4)).float().to(self.device)\nloss = (loss * weights).sum()"},
    ),
    "a Python counter": Fault(
        "graph_break",
        "`self.calls`",
        {"init": "self.calls = 0", "forward": "self.calls += 1  # here\nh = h / self.calls"},
        {"init": 'self.register_buffer("calls", torch.zeros(()))', "forward": "h = h / self.calls.add_(1)"},
    ),
    "host randomness": Fault(
        "graph_break",
        "random numbers",
        {"forward": "h = h * np.random.uniform(0.9, 1.1)  # here"},
        {"forward": "h = h * torch.empty((), device=h.device).uniform_(0.9, 1.1)"},
    ),
    "a counter in a dict": Fault(
        "graph_break",
        "`self.seen`",
        {"init": 'self.seen = {"calls": 0}', "forward": 'self.seen["calls"] += 1  # here'},
        {"init": 'self.seen = {"calls": 0}', "forward": 'h = h + self.seen["calls"]'},
    ),
    "a generator of one's own": Fault(
        "graph_break",
        "random numbers",
        {"init": "self.draw = np.random.default_rng(0)", "forward": "h = h * self.draw.uniform(0.9, 1.1)  # here"},
        {"init": "self.gain = np.random.default_rng(0).uniform(0.9, 1.1)", "forward": "h = h * self.gain"},
    ),
    "a number for an argument": Fault(
        "graph_break",
        "argument gain",
        {"logits": "logits = self.net(x, gain=batch_idx / 10)  # here"},
        {"logits": "logits = self.net(x, gain=torch.tensor(batch_idx / 10, device=self.device))"},
    ),
    "a metric that counts with bincount": Fault(
        "dynamic_shape", "bincount", _counting(False), _counting(True), cure="deterministic=True"
    ),
    "a distribution that validates": Fault(
        "host_sync",
        "torch.distributions",
        {"step": "loss = loss + torch.distributions.Normal(logits, 1.0).entropy().sum()  # here"},
        {"step": "loss = loss + torch.distributions.Normal(logits, 1.0, validate_args=False).entropy().sum()"},
        cure="validate_args=False",
    ),
    "tokens of any length": Fault("recompilation", "input_ids", _tokens(1), _tokens(16), cure="pad_to_multiple_of"),
    "a packed sequence": Fault(
        "recompilation",
        "new shapes",
        _recurrent(
            "packed = nn.utils.rnn.pack_padded_sequence(x, lengths.sort(descending=True)[0], True)  # here\n"
            "logits = self.rnn(packed)[1][0]"
        ),
        _recurrent("logits = self.rnn(x)[0].gather(1, (lengths - 1).to(x.device).view(4, 1, 1).expand(4, 1, 4))[:, 0]"),
        cure="padded batch",
    ),
    "an operator that the card lacks": Fault(
        "cpu_fallback",
        "det",
        {"step": "loss = loss + torch.linalg.det(logits.detach())  # here"},
        {"step": "loss = loss + logits.diagonal().sum()"},
    ),
    "a complex tensor": Fault(
        "unsupported",
        "omplex",
        {"forward": "h = torch.view_as_complex(h.view(-1, 32, 4, 2)).abs().repeat(1, 1, 2)  # here"},
        {"forward": "h = h.view(-1, 32, 4, 2).sum(-1).repeat(1, 1, 2)"},
    ),
    "Inductor": Fault(
        "unsupported",
        "inductor",
        {"model": "self.net = torch.compile(self.net, backend='inductor')  # here"},
        {},
        cure="hpu_backend",
    ),
    "one_hot without classes": Fault(
        "unsupported",
        "one_hot",
        {"step": "if batch_idx == 1:\n    F.one_hot(y)  # here"},
        {"step": "F.one_hot(y, 4)"},
        cure="num_classes",
    ),
    "a CPU scalar as a bound, after it was an operand": Fault(
        "unsupported",
        "CPU tensor without dimensions",
        {
            "model": "self.least = torch.tensor(0.1)",
            "hook": "def on_train_start(self): torch.ones(1, device=self.device) * self.least",
            "step": "loss = loss.maximum(self.least)  # here",
        },
        {
            "model": "self.least = torch.tensor(0.1)",
            "hook": "def on_train_start(self): torch.ones(1, device=self.device) * self.least",
            "step": "loss = loss * self.least * torch.tensor(2.0) + self.least.data.sqrt().item()",
        },
        cure="Python number",
    ),
    "a wide kernel in lazy mode": Fault(
        "unsupported",
        "wrong gradient",
        {"step": "loss = loss + F.conv1d(logits.repeat(1, 75)[:, None], x.new_ones(1, 1, 240)).mean()  # here"},
        {"step": "loss = loss + F.conv1d(logits.repeat(1, 75)[:, None], x.new_ones(1, 1, 120)).mean()"},
        options=("--lazy",),
        cure="narrower",
    ),
    "a large square kernel in lazy mode": Fault(
        "unsupported",
        "stop the card",
        {"step": "F.conv2d(x.new_ones(1, 1, 54, 54), x.new_ones(1, 1, 44, 44))  # here"},
        {"step": "F.conv2d(x.new_ones(1, 1, 54, 54), x.new_ones(1, 1, 44, 22))"},
        options=("--lazy",),
        cure="narrower",
    ),
    "a generator under lazy collectives": Fault(
        "unsupported",
        "exponential_",
        {"top": _LAZY_COLLECTIVES, "step": "x.new_empty(4).exponential_(generator=torch.Generator())  # here"},
        {"top": _LAZY_COLLECTIVES, "step": "x.new_empty(4).exponential_()"},
        options=("--lazy",),
        cure="on the host",
    ),
    "a hash past 32 bits": Fault(
        "overflow",
        "`mul`",
        {"step": "hashed = (y + 5) * 1_000_000_007  # here"},
        {"step": "hashed = (y + 5) * 1_000_003"},
    ),
    "the logarithm of zero": Fault(
        "not_finite",
        "`log`",
        {"forward": "h = h.log()  # here"},
        {"forward": "h = h.log1p().masked_fill(h > 0, float('-inf')).exp()"},
    ),
    "angles in bfloat16": Fault(
        "precision",
        "`sin`",
        _in_bfloat16("h = (h * 3000).sin()  # here"),
        _in_bfloat16("h = h.sin()"),
    ),
    "a collective on one rank": Fault(
        "rank_mismatch",
        "Rank 0 calls",
        _on_two_cards("if self.global_rank == 0:\n    self.all_gather(loss)  # here"),
        _on_two_cards("self.all_gather(loss)"),
    ),
    "too much memory": Fault(
        "memory",
        "out of memory",
        {"step": "if batch_idx == 3:\n    torch.empty(100 << 30, dtype=torch.uint8, device=self.device)  # here"},
        {"step": "if batch_idx == 3:\n    torch.empty(100 << 10, dtype=torch.uint8, device=self.device)"},
    ),
}
