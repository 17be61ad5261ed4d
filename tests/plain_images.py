"""The image methods written the plain way. The tests check the fast forms against these; the benchmark times both."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


def features(model, images):
    """The library's own convolutions."""
    for conv in model.features:
        if isinstance(conv, nn.Conv2d):
            images = F.relu(F.conv2d(images, conv.weight, conv.bias, conv.stride))
    return images.flatten(1)


def head(weights, x):
    for weight, bias in zip(weights[::2], weights[1::2], strict=True):
        x = F.linear(x, weight, bias)
    return x


def adapted_loss(model, task, examples, inner_lr):
    weights = list(model.head.parameters())
    for example in examples:
        loss = F.cross_entropy(head(weights, example[None]), task.support_labels[:1])
        grads = torch.autograd.grad(loss, weights, create_graph=True)
        weights = [weight - inner_lr * grad for weight, grad in zip(weights, grads, strict=True)]
    return F.cross_entropy(head(weights, features(model, task.query)), task.query_labels)


def meml_loss(model, task, inner_lr):
    support = features(model, task.support)
    return adapted_loss(model, task, [(model.attention(support).softmax(0) * support).sum(0)], inner_lr)


def oml_loss(model, task, inner_lr):
    return adapted_loss(model, task, [features(model, image[None])[0] for image in task.support], inner_lr)


@torch.no_grad()
def hardest(model, candidates, labels):
    return max(candidates, key=lambda images: F.cross_entropy(model.head(features(model, images)), labels).item())


def outer_step(model, optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    for parameter in model.parameters():
        parameter.grad.clamp_(-5, 5)
    optimiser.step()


def finetune(model, last, learn, test, rate):
    """One draw of images (classes, images, C, H, W), each going alone through the whole network."""
    classifier = copy.deepcopy(model.head)
    classifier[-1].weight, classifier[-1].bias = nn.Parameter(last.clone()), nn.Parameter(last.new_zeros(len(last)))
    optimiser = torch.optim.Adam(classifier.parameters(), rate)

    def logits(image):
        with torch.no_grad():
            x = features(model, image[None])
        return classifier(x)

    for label, images in enumerate(learn):
        for image in images:
            optimiser.zero_grad()
            F.cross_entropy(logits(image), torch.tensor([label], device=last.device)).backward()
            optimiser.step()
    right = [logits(image).argmax().item() == label for label, images in enumerate(test) for image in images]
    return 100 * sum(right) / len(right)
