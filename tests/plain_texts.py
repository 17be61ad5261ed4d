"""Algorithm 1 written a second time from the paper, with no speed-up and no deviation.

Every batch is padded in full, and each text is encoded at each use. The tests check the script
against this, and the benchmark times both.
"""

import copy

import torch
import torch.nn.functional as F


def embed(model, texts):
    """Every batch is padded to the full length."""
    encoder, vectors = model.encoder, []
    for start in range(0, len(texts), 16):
        options = {
            "padding": "max_length",
            "truncation": True,
            "max_length": encoder.max_tokens,
            "return_tensors": "pt",
        }
        tokens = encoder.tokenizer(texts[start : start + 16], **options).to(model.counts.device)
        mask = tokens["attention_mask"][..., None]
        vectors.append((encoder.model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
    return model.projection(torch.cat(vectors))


def loss_of(model, head, texts, labels):
    with torch.no_grad():
        features = embed(model, texts)
    return F.cross_entropy(model.logits(features, head), labels)


def inner_loop(model, texts, labels, augment, inner_lr, labelled):
    head = copy.deepcopy(model.head)
    optimiser = torch.optim.SGD(head.parameters(), inner_lr)
    for start in range(0, len(texts), 16):
        batch, y = texts[start : start + 16], labels[start : start + 16]
        loss = loss_of(model, head, batch, y)
        if labelled:
            loss = loss + loss_of(model, head, augment(batch, "weak"), y)
        else:
            with torch.no_grad():
                answer = model.logits(embed(model, augment(batch, "weak")), head).argmax(1)
            loss = loss + loss_of(model, head, augment(batch, "strong"), answer)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return head


def outer_gradient(model, head, texts, labels):
    """In batches of 16, as BERT-base needs. Leaves the gradient in the model."""
    model.zero_grad()
    head.zero_grad()
    for start in range(0, len(texts), 16):
        logits = model.logits(embed(model, texts[start : start + 16]), head)
        loss = F.cross_entropy(logits, labels[start : start + 16], reduction="sum")
        (loss / len(texts)).backward()
    for ours, adapted in zip(model.head.parameters(), head.parameters(), strict=True):
        ours.grad = adapted.grad


def literal_episode(model, optimiser, episode, augment, inner_lr, size):
    """Algorithm 1, line by line."""
    texts, device = episode.texts, model.counts.device
    with torch.no_grad():
        features = embed(model, texts)
        if episode.labels:
            labels = torch.tensor(episode.labels, device=device)
            for label in set(episode.labels):
                model.prototypes[label] = features[labels == label].mean(0)
                model.counts[label] += 1
        else:
            distances = torch.cdist(features, model.prototypes)
            labels = distances.masked_fill(model.counts == 0, torch.inf).argmin(1)
    head = inner_loop(model, texts, labels, augment, inner_lr, bool(episode.labels))
    with torch.no_grad():
        for label in sorted({*model.memory, *labels.tolist()}):
            new = [text for text, given in zip(texts, labels, strict=True) if given == label]
            candidates = list(dict.fromkeys(new + model.memory.get(label, [])))
            features = embed(model, candidates)
            nearest = (features - model.prototypes[label]).norm(dim=1).argsort()[:size]
            model.memory[label] = [candidates[row] for row in nearest]
            model.prototypes[label] = features[nearest].mean(0)
    stored, labels = model.read_memory()
    outer_gradient(model, head, augment(stored, "strong"), labels)
    optimiser.step()
