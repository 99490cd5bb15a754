"""Continuing a prompt as text."""

from collections.abc import Generator, Iterable

from vkbackend.engine.jobs import Job
from vkbackend.engine.scheduler import Scheduler
from vkbackend.text import TextStream, Tokenizer


def pieces_of(
    job: Job, scheduler: Scheduler, tokenizer: Tokenizer, stop: Iterable[str] = ()
) -> Generator[str, None, None]:
    """Runs this job alone, until it finishes or a stop string comes."""
    stream = TextStream(tokenizer, stop)
    scheduler.add(job)
    try:
        while not job.finish and not stream.stopped:
            for _, tokens in scheduler.step():
                for index, drawn in enumerate(tokens, 1):
                    if text := stream.push(drawn.token):
                        yield text
                    if stream.stopped:
                        job.generated, job.finish = job.generated - len(tokens) + index, "cancelled"
                        break
    finally:
        scheduler.cancel(job)
    if job.error:
        raise job.error
    if text := stream.flush():
        yield text
