"""Layers and optimizers, captured and then trained on in dynamic mode. Run this file with a folder for the results."""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn, optimizer
from paddle.static import InputSpec
from pirkit.dialects import PirkitError
from pirkit.tools import capture

IDS = np.random.default_rng(0).integers(0, 8, (2, 4, 3))
INPUTS = {"ids": IDS[0], "labels": IDS[1]}


class Net(nn.Layer):
    """It has a tied weight, a frozen one, one of its own settings, and buffers that are read and written."""

    def __init__(self, middle=None):
        super().__init__()
        self.embed = nn.Embedding(8, 4)
        self.mix = nn.Linear(4, 4, paddle.ParamAttr(learning_rate=0.5, need_clip=False))
        self.mix.bias.stop_gradient = True
        self.norm = nn.BatchNorm1D(4, data_format="NLC")
        self.middle = middle or nn.Identity()
        self.head = nn.Layer()
        self.head.weight = self.embed.weight
        self.register_buffer("shift", paddle.arange(4, dtype="float32"), persistable=False)

    def forward(self, ids, labels=None, halved=False):
        x = self.middle(self.norm(paddle.tanh(self.mix(self.embed(ids)))) + self.shift)
        with paddle.no_grad():
            size = x.abs().mean()
        frozen = x.detach() + x.mean().item() + paddle.to_tensor(x.numpy())
        logits = paddle.matmul(x / size + frozen, self.head.weight, transpose_y=True)
        if labels is None:
            return {"logits": logits / 2 if halved else logits}
        loss = nn.functional.cross_entropy(logits, labels)
        if loss > 0:
            loss = loss * 2
        return loss, logits


def grouped(net, **first):
    return [
        {"params": [net.embed.weight], **first},
        {"params": [*net.mix.parameters(), net.norm.weight, net.norm.bias]},
    ]


def adamw(net):
    return optimizer.AdamW(
        optimizer.lr.ExponentialDecay(0.02, 0.5),
        beta1=0.8,
        epsilon=1e-4,
        parameters=grouped(net, weight_decay=0.5, learning_rate=2.0, beta1=0.5),
        apply_decay_param_fun=lambda name: name != net.norm.weight.name,
        grad_clip=nn.ClipGradByGlobalNorm(0.1),
    )


def loaded(net):
    earlier, fresh = (optimizer.Adam(0.02, epsilon=1e-4, parameters=net.parameters(), weight_decay=0.1) for _ in "ab")
    eager_step(net, earlier)
    fresh.set_state_dict(earlier.state_dict())
    return fresh, earlier


OPTIMIZERS = {
    "AdamW": adamw,
    "Momentum": lambda net: optimizer.Momentum(0.1, 0.5, grouped(net, weight_decay=0.3), True, 0.1),
    "SGD": lambda net: optimizer.SGD(0.1, net.parameters(), paddle.regularizer.L1Decay(0.1), nn.ClipGradByValue(0.1)),
    "Lamb": lambda net: optimizer.Lamb(0.02, 0.3, parameters=net.parameters(), exclude_from_weight_decay_fn=is_vector),
    "RMSProp": lambda net: optimizer.RMSProp(0.02, 0.5, 1e-3, 0.3, True, net.parameters()),
    "Adagrad": lambda net: optimizer.Adagrad(0.1, parameters=net.parameters(), initial_accumulator_value=0.5),
    "Adadelta": lambda net: optimizer.Adadelta(0.5, 1e-3, 0.5, net.parameters(), grad_clip=nn.ClipGradByNorm(0.1)),
    "Adamax": lambda net: optimizer.Adamax(0.02, 0.5, epsilon=1e-4, parameters=net.parameters()),
    "NAdam": lambda net: optimizer.NAdam(0.02, 0.5, epsilon=1e-4, parameters=net.parameters()),
    "RAdam": lambda net: optimizer.RAdam(0.02, 0.5, epsilon=1e-4, parameters=net.parameters()),
}


def is_vector(parameter):
    return parameter.ndim == 1


def eager_step(net, updater):
    loss = net(**{name: paddle.to_tensor(x) for name, x in INPUTS.items()})[0]
    loss.backward()
    updater.step()
    updater.clear_grad()
    return loss.numpy()


def train(folder, net, captured, updater):
    capture(net, INPUTS, folder, captured)
    losses = [eager_step(net, updater) for _ in range(2)]
    state = {f"state/{name}": x.numpy() for name, x in net.state_dict().items() if name != "head.weight"}
    np.savez(folder / "expected.npz", loss=losses, **state)


class Doubled(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


class OwnGradient(nn.Layer):
    def forward(self, x):
        return Doubled.apply(x)


class ThroughNumpy(nn.Layer):
    def forward(self, x):
        return x * float(np.linalg.norm(x.numpy()))


class OwnOptimizer(optimizer.SGD):
    pass


def refusal(folder, net, inputs=INPUTS, kind=optimizer.SGD, parameters=None):
    try:
        capture(net, inputs, folder / "refused", kind(0.1, parameters=parameters or net.parameters()))
    except PirkitError as error:
        return str(error)


def main(folder, names):
    paddle.seed(1)
    np.savez(folder / "inputs.npz", **INPUTS)
    for name in names:
        net = Net()
        updater = OPTIMIZERS[name](net)
        eager_step(net, updater)
        if name == "AdamW":
            updater._learning_rate.step()
        train(folder / name, net, updater, updater)
    net = Net()
    train(folder / "loaded", net, *loaded(net))

    before = [parameter.name for parameter in net.parameters()]
    net.eval()
    capture(net, {"ids": InputSpec([None, 3], "int64"), "halved": True}, folder / "inference")
    np.save(folder / "logits.npy", net(paddle.to_tensor(IDS[0]), halved=True)["logits"].numpy())
    assert before == [parameter.name for parameter in net.parameters()] and "forward" not in vars(net.mix)

    net = Net(nn.Dropout(0.5))
    capture(net, INPUTS, folder / "dropout", optimizer.SGD(0.0, net.parameters()))
    net = Net(nn.Silu())
    net.norm = nn.Identity()
    net.to(dtype="bfloat16")
    capture(net, INPUTS, folder / "bfloat16", optimizer.AdamW(1e-4, parameters=net.parameters(), multi_precision=True))
    with paddle.LazyGuard():
        net = Net(nn.Sequential(nn.Linear(4, 2**30), nn.Linear(2**30, 4)))
    capture(net, INPUTS, folder / "lazy", optimizer.AdamW(parameters=net.parameters()))

    refusals = {
        "numpy": refusal(folder, Net(nn.Sequential(ThroughNumpy()))),
        "pylayer": refusal(folder, Net(OwnGradient())),
        "optimizer": refusal(folder, Net(), kind=OwnOptimizer),
        "argument": refusal(folder, Net(), {"ids": IDS[0], "label": IDS[1]}),
        "no loss": refusal(folder, Net(), {"ids": IDS[0]}),
        "other parameters": refusal(folder, Net(), parameters=Net().parameters()),
    }
    (folder / "refusals.json").write_text(json.dumps(refusals))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
