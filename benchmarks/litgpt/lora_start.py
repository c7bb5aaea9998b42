"""Gives the CPU the random LoRA matrices that the cards drew. The first step has a learning rate of 0."""

import shutil

import torch

shutil.copytree("out/start", "out/lora-start", dirs_exist_ok=True)
drawn = torch.load("out/lora/step-000001/lit_model.pth.lora")["model"]
torch.save(torch.load("out/start/lit_model.pth") | drawn, "out/lora-start/lit_model.pth")
