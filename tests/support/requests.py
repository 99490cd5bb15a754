"""Requests on an engine, with no thread between."""

from dataclasses import dataclass, field

import numpy as np

from vkbackend.engine.model_runner import ModelRunner
from vkbackend.errors import DeviceLost
from vkbackend.scheduler.request import Request, Usage
from vkbackend.settings import Sampling


@dataclass
class Outcome:
    """All the updates of one request."""

    sampled: list = field(default_factory=list)
    usage: Usage | None = None
    finish: str | None = None
    error: Exception | None = None

    def add(self, update):
        assert not self.finish, "an update came after the last"
        self.sampled += update.tokens
        self.usage, self.finish, self.error = update.usage, update.finish, update.error

    @property
    def tokens(self):
        return [each.token for each in self.sampled]

    @property
    def logits(self):
        """Less each row's mean. The request must have asked for the log-probabilities of the whole vocabulary."""
        return centred(np.array([[logprob for _, logprob in sorted(each.top)] for each in self.sampled]))


class Traffic(dict):
    """Each request's outcome so far."""

    def __init__(self, engine, *requests):
        self.engine = engine
        for request in requests:
            self.add(request)

    def add(self, request):
        self[request] = Outcome()
        self.engine.add(request)
        return self[request]

    def cancel(self, request):
        self[request].add(self.engine.cancel(request))

    def step(self):
        news = self.engine.step()
        for request, update in news:
            self[request].add(update)
        return news

    def finish(self):
        while not self.engine.idle:
            self.step()
        return list(self.values())


class Forced:
    """A constraint that allows only the tokens of one text, so that near ties can't lead two runs apart."""

    def __init__(self, tokens, vocabulary=512):
        self._tokens, self._vocabulary = list(tokens), vocabulary

    def allowed(self):
        return np.packbits(np.arange(self._vocabulary) == self._tokens[0], bitorder="little").view(np.uint32)

    def accept(self, token):
        assert token == self._tokens.pop(0)


def greedy(ids, count, **options):
    return Request(ids, Sampling(temp=0), count, **options)


def forced(ids, continuation, **options):
    """Its outcome has the logits before each token of the continuation."""
    return greedy(ids, len(continuation), constraint=Forced(continuation), top_logprobs=512, **options)


def draft_from(monkeypatch, guess):
    """`guess(request, index)` is the draft for a request's token of that index."""

    def drafts(_, batch, __):
        spans = [(span.sequence, span.drafts) for span in batch.decodes if span.drafts]
        return {each: [guess(each.request, each.sampled + index) for index in range(room)] for each, room in spans}

    monkeypatch.setattr(ModelRunner, "_draft", drafts)


def lose_the_device_at(monkeypatch, position, times=10**6):
    """Any step that would feed the token at this position loses the device, until that has happened `times` times."""
    submit, losses = ModelRunner.submit, iter(range(times))

    def losing(runner, batch, *rest):
        if any(0 <= position - span.position < span.length for span in batch.spans) and next(losses, None) is not None:
            raise DeviceLost("the device was lost; load the model again")
        return submit(runner, batch, *rest)

    monkeypatch.setattr(ModelRunner, "submit", losing)


def run_all(engine, *requests):
    return Traffic(engine, *requests).finish()


def run_one(engine, request):
    """Raises its error, if it fails."""
    (outcome,) = run_all(engine, request)
    if outcome.error:
        raise outcome.error
    return outcome


def tokens_of(engine, *requests):
    return [outcome.tokens for outcome in run_all(engine, *requests)]


def centred(logits):
    return logits - logits.mean(-1, keepdims=True)
