import warnings

import pytest
import torch

from tests.models import Regression, assert_same_weights, batches, loader, mlp, train_in_plain_pytorch, trainer

pytestmark = pytest.mark.hpu


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


@pytest.mark.parametrize(
    ("precision", "activations", "weights", "tolerance"),
    [
        ("32-true", torch.float32, torch.float32, 1e-6),
        ("bf16-mixed", torch.bfloat16, torch.float32, 2e-3),
        ("bf16-true", torch.bfloat16, torch.bfloat16, 1e-2),
        ("16-mixed", torch.float16, torch.float32, 2e-4),
    ],
)
def test_precision_alone_chooses_the_types(precision, activations, weights, tolerance, lazy):
    model, seen = Regression(mlp, sgd), set()
    model.net[0].register_forward_hook(lambda layer, _, output: seen.add((output.dtype, layer.weight.dtype)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(CUDA|cuda).*")
        trainer(precision=precision, gradient_clip_val=0.3).fit(model, loader())
    assert seen == {(activations, weights)}
    assert_same_weights(model.float(), train_in_plain_pytorch(Regression(mlp, sgd), clip=0.3), atol=tolerance)


def test_loss_scaling_skips_an_overflowed_step_and_keeps_gradscalers_state():
    data = batches(3)
    data[1][1][0, 0] = 1e9
    model, made = Regression(mlp, sgd), trainer(precision="16-mixed")
    made.fit(model, loader(data))

    reference, scaler = Regression(mlp, sgd), torch.amp.GradScaler("cpu")
    optimizer = reference.configure_optimizers()
    for batch in data:
        with torch.autocast("cpu", torch.float16):
            loss = reference.loss(batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert made.precision_plugin.state_dict() == scaler.state_dict()
    assert scaler.get_scale() == 2**15
    assert_same_weights(model, reference, atol=2e-4)


def test_logged_values_are_not_rounded_by_autocast():
    class Model(Regression):
        def validation_step(self, batch):
            self.log("value", 1001.0)

    assert trainer(precision="bf16-mixed").validate(Model(), loader(), verbose=False) == [{"value": 1001}]
